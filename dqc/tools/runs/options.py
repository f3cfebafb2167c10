"""How a model is loaded and sampled. `dqc --help` reads this, so it imports no torch."""
# ruff: noqa: RUF009

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dqc.io.words import Offload
from dqc.tools.keywords import Options, option

if TYPE_CHECKING:
    import torch

    from dqc.checkpoint.location import HubOptions, Replacements
    from dqc.checkpoint.lora import Loras
    from dqc.loading.dtypes import DtypesLike

# The seconds that a server gets for one picture. Its first may include compiling.
TIMEOUT = 600


@dataclass(frozen=True)
class SamplingOptions(Options):
    heading = "Sampling"

    seeds: int | None = option(None, int, "How many seeds for each prompt.", "N")
    steps: int | None = option(None, int, "Denoising steps.", "N")
    scheduler: str | None = option(None, str, "A diffusers class, and settings to change.", "NAME[:shift=5]")
    arguments: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class LoadingOptions(Options):
    heading = "Loading"

    dtype: DtypesLike | None = option(None, str, "To compute in. Default: as stored. By component: bf16,vae=fp32.")
    lora: Loras | None = option(None, list[str], "Merge it first; repeatable.", "FILE[:SCALE][@COMPONENT]")
    components: Replacements | None = option(
        None, list[str], "Take that model from a file, or owner/repo/file; repeatable.", "COMPONENT=FILE", "--with"
    )
    config: str | None = option(None, str, "For a single file: its diffusers model.", "MODEL")
    device: torch.device | str | None = option(None, str, "cpu, cuda, cuda:1... Default: the best one here.")
    offload: str = option("auto", str, "For a small GPU. auto goes by the free VRAM.", Offload.choices())
    backend: str | None = option(None, str, "Pin the kernels: names, with commas.")
    revision: str | None = option(None, str, "A hub branch, tag or commit.")
    variant: str | None = option(None, str, "The weight files' variant, such as fp16.")
    workflow: str | None = option(None, str, "Of a modular pipeline: load only what it needs.", "NAME")
    local_files_only: bool = option(False, bool, "Use only files that are here.", None, "--offline")
    distributed: bool = False

    def hub_options(self) -> HubOptions:
        from dqc.checkpoint.location import HubOptions

        names = "revision", "variant", "local_files_only", "config", "workflow", "components"
        return HubOptions(**{name: getattr(self, name) for name in names}, needs_pipeline=True)
