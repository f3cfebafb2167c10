"""Keep compiled artefacts in a folder, so that another process or machine starts warm.

They are code, so they are read only from a folder that the user names.
"""

from __future__ import annotations

import io
import logging
import time
import zipfile
from pathlib import Path

import psutil
import torch

from dqc.errors import RunError
from dqc.io.cache import Cache
from dqc.io.disk import write_atomically

logger = logging.getLogger(__name__)
GRAPHS = "graphs/"


class ArtefactCache:
    """A zip file for each plan. It is replaced in one step, so replicas that race each leave a whole one."""

    def __init__(self, folder: Path, description: str) -> None:
        self.entry = Cache(folder).entry("compiled", torch.__version__, description)
        self._since = time.time()
        # One for each compile: loading a bundle of torch's yields only what was added since the bundle before it.
        self._bundles: list[bytes] = []
        self._stored: set[str] = set()

    def restore(self) -> bool:
        """Put the artefacts where Inductor looks for them. Return whether there were any."""
        if (content := self.entry.read()) is None:
            return False
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            bundles = [members.pop(name) for name in list(members) if name.startswith(GRAPHS)]
            stored = {key for bundle in bundles for key in _keys(torch.compiler.load_cache_artifacts(bundle))}
            root = _inductor_folder()
            for name, library in members.items():
                if (path := (root / name).resolve()).is_relative_to(root) and not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(path, library)
            self._bundles, self._stored = bundles, stored
        except Exception as error:  # Whatever is wrong with a cache, the cure is to compile.
            logger.warning(
                "Could not use the compile cache %s (%r), so the blocks are compiled.", self.entry.path, error
            )
            return False
        return True

    def save(self) -> None:
        saved = torch.compiler.save_cache_artifacts()
        if saved is None or not _keys(saved[1]) - self._stored:
            return
        self._bundles.append(saved[0])
        self._stored |= _keys(saved[1])
        content = io.BytesIO()
        try:
            with zipfile.ZipFile(content, "w") as archive:
                for number, bundle in enumerate(self._bundles):
                    archive.writestr(f"{GRAPHS}{number}", bundle)
                for path in self._cpu_kernels():
                    archive.write(path, path.relative_to(_inductor_folder()))
            self.entry.write(content.getvalue())
        except (OSError, RunError) as error:
            logger.warning("The compiled blocks were not cached: %s", error)

    def _cpu_kernels(self) -> list[Path]:
        """torch's own bundle holds their source only, and building it is most of a CPU's compile time."""
        process = psutil.Process()
        mapped = {region.path for region in process.memory_maps()} if hasattr(process, "memory_maps") else set()
        built = _inductor_folder().glob("*/*.so")
        # Inductor's probes of the instruction set run in other processes, so they are known by their age alone.
        return [p for p in built if str(p) in mapped or self._since < p.stat().st_mtime < time.time() - 1]


def _keys(info: torch.compiler._cache.CacheInfo | None) -> set[str]:
    return set(info.aot_autograd_artifacts) if info else set()


def _inductor_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir()).resolve()
