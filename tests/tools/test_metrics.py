import functools
import hashlib
import http.server
import socket
import threading

import numpy as np
import pytest
import skimage.data
import torch
from safetensors.torch import load_file, save_file

import dqc
from dqc.generation.bf16 import WidenedProducts
from dqc.generation.media import Media
from dqc.tools.metrics import backbone, pixels
from dqc.tools.metrics.perceptual import Lpips
from dqc.tools.metrics.statistics import sign_of, summarize
from dqc.tools.metrics.tensors import tensor_error
from tests.support.models import flux, relative_error, run_flux

ASTRONAUT = skimage.data.astronaut()[None]


def test_lpips_gives_the_known_scores(alexnet):
    lpips = Lpips(alexnet)
    assert lpips(ASTRONAUT, ASTRONAUT // 32 * 32) == [pytest.approx(0.1308, abs=2e-4)]
    assert lpips(ASTRONAUT, np.roll(ASTRONAUT, 4, 2)) == [pytest.approx(0.0879, abs=2e-4)]
    assert lpips(ASTRONAUT, ASTRONAUT) == [0]
    assert lpips(ASTRONAUT[:, :8, :9], ASTRONAUT[:, 8:16, :9])[0] > 0
    assert Lpips(alexnet, size=256)(ASTRONAUT, np.roll(ASTRONAUT, 4, 2))[0] < 0.07


def test_a_random_or_partial_backbone_is_refused(alexnet, tmp_path):
    weights = load_file(alexnet)
    save_file({name: torch.randn_like(tensor) for name, tensor in weights.items()}, tmp_path / "random.safetensors")
    save_file({name: t for name, t in weights.items() if ".10." not in name}, tmp_path / "partial.safetensors")
    (tmp_path / "text.pth").write_text("hello")
    for name, message in (
        ("random.safetensors", "untrained"),
        ("partial.safetensors", "not torch"),
        ("text.pth", "plain"),
    ):
        with pytest.raises(dqc.DqcError, match=message):
            Lpips(tmp_path / name)


def test_a_named_folder_is_searched_and_a_missing_path_is_an_error(alexnet, tmp_path):
    torch.save(load_file(alexnet), tmp_path / "alexnet-owt.pth")
    (tmp_path / "resnet.pth").touch()
    assert Lpips(backbone.find_backbone(tmp_path)).network == "alex"
    with pytest.raises(dqc.DqcError, match="do not exist"):
        backbone.find_backbone(tmp_path / "typo")


@pytest.fixture
def online(without_lpips, monkeypatch):
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *arguments, **options: 1 / 0)


@pytest.mark.usefixtures("online")
def test_the_backbone_is_downloaded_into_torchvisions_cache(tmp_path, monkeypatch):
    name = f"alexnet-{hashlib.sha256(b'weights').hexdigest()[:8]}.pth"
    (tmp_path / name).write_bytes(b"weights")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(backbone, "TORCHVISION_URL", f"http://127.0.0.1:{server.server_port}/{name}")
        found = backbone.find_backbone()
        server.shutdown()
    assert found.read_bytes() == b"weights"
    assert backbone.find_backbone(download=False) == found


@pytest.mark.usefixtures("online")
def test_a_server_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(backbone, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(backbone, "TORCHVISION_URL", f"http://127.0.0.1:{silent.getsockname()[1]}/a.pth")
        assert backbone.find_backbone() is None


def test_psnr_and_flicker_follow_their_definitions():
    video = np.random.default_rng(0).integers(0, 200, (4, 16, 16, 3), dtype=np.uint8)

    def measure(metric, change):
        return metric.measure(Media(video, is_video=True), Media(video + change, is_video=True))

    assert measure(pixels.Psnr(), 5) == [pytest.approx(20 * np.log10(255 / 5))] * 4
    assert measure(pixels.Flicker(), 5) == [0] * 3
    assert measure(pixels.Flicker(), np.uint8([0, 10, 0, 10])[:, None, None, None]) == [pytest.approx(10 / 255)] * 3


def test_tensor_errors_follow_their_definitions():
    error = tensor_error(torch.tensor([3.0, 4.0]), torch.tensor([0.0, 8.0]))
    assert dict(error) == pytest.approx({"relative_l2": 1, "cosine": 0.8, "mae": 3.5, "rmse": 12.5**0.5, "max": 4})


def test_the_interval_is_close_to_normal_theory_and_counts_prompts_not_seeds():
    values = np.random.default_rng(0).normal(size=100)
    low, high = summarize(values.tolist(), range(100)).interval
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 10, rel=0.1)
    repeated = summarize(np.repeat(values, 9).tolist(), np.repeat(range(100), 9).tolist())
    assert repeated.interval == pytest.approx((low, high))


def test_a_verdict_needs_enough_samples_and_a_clear_sign():
    def sign(values):
        return sign_of(summarize(values, range(len(values))), len(values))

    assert [sign([1, 2, 1]), sign([1, 2] * 4), sign([-1, -2] * 4), sign([1, -1] * 4)] == [0, 1, -1, 0]


def test_widened_products_give_bf16s_results():
    layer, x = torch.nn.Linear(256, 256).bfloat16(), torch.randn(64, 256).bfloat16()
    model = flux().bfloat16()
    with WidenedProducts():
        widened, output = layer(x), run_flux(model)
        with pytest.raises(RuntimeError, match="dtype"):
            torch.nn.Linear(256, 4)(x)
    assert (widened == layer(x)).float().mean() > 0.99
    assert output.dtype == torch.bfloat16
    assert relative_error(output, run_flux(model)) < 0.01


def test_widening_leaves_another_tools_quantized_weight_alone():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    model, x = torch.nn.Sequential(torch.nn.Linear(32, 32)).bfloat16(), torch.randn(4, 32).bfloat16()
    quantize_(model, Float8WeightOnlyConfig())
    with WidenedProducts():
        output = model(x)
    assert relative_error(output, model(x)) < 0.01
