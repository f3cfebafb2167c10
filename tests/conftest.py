import gc
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
import pytest
import torch
from hypothesis import HealthCheck, settings

from dqc.errors import warn_once
from tests.support import lpips_weights

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The user's own cache and pins must neither change the tests nor be changed by them.
_cache = tempfile.TemporaryDirectory(prefix="dqc-tests-")
os.environ["DQC_CACHE"] = _cache.name
for _name in ("DQC_API_KEY", "DQC_BACKEND", "DQC_LPIPS_WEIGHTS"):
    os.environ.pop(_name, None)

# The C++ kernels are keyed by dqc's source, so all workers and all runs can share one build.
_kernels = platformdirs.user_cache_path("dqc-tests") / "kernels"
with suppress(OSError):  # Windows allows links only in developer mode.
    _kernels.mkdir(parents=True, exist_ok=True)
    Path(_cache.name, "kernels").symlink_to(_kernels)


class _RootIsNoPackage:
    """Its __init__.py is for ComfyUI. pytest would import that under the checkout's name, whatever that is."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None


def pytest_configure(config):
    config.pluginmanager.register(_RootIsNoPackage())  # This file's own hooks reach only what is inside tests/.


@pytest.fixture(autouse=True, scope="module")
def _cheap_garbage_collection():
    """dqc collects between models, and each pass would walk the millions of objects that the imports made."""
    gc.set_threshold(20_000)
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def _nothing_was_said_yet():
    warn_once.cache_clear()


@pytest.fixture(scope="session")
def alexnet():
    return lpips_weights.alexnet_file()


@pytest.fixture
def with_lpips(alexnet, monkeypatch):
    monkeypatch.setenv("DQC_LPIPS_WEIGHTS", str(alexnet))


@pytest.fixture
def without_lpips(monkeypatch, tmp_path):
    """A machine with no backbone and no network."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr("dqc.tools.metrics.backbone.HUB_FILE", "in-no-cache.safetensors")
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: True)


@pytest.fixture(scope="session")
def flux_folder(tmp_path_factory):
    """A lone BF16 transformer in several shards. Tests must not change it."""
    from tests.support.models import flux  # Not at the top, where it would import Triton too early.

    folder = tmp_path_factory.mktemp("flux")
    flux().to(torch.bfloat16).save_pretrained(folder, max_shard_size="200KB")
    return folder
