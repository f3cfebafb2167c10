"""The two nodes, as ComfyUI's interface shows them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import folder_paths
from comfy_api.latest import ComfyExtension, io

from dqc.errors import DqcError, warn_once
from dqc.integrations.comfyui.loading import find_models, load_denoiser
from dqc.integrations.comfyui.model import build_patcher
from dqc.integrations.comfyui.speedups import Attachment, attach, with_recipe
from dqc.integrations.comfyui.typed import typed_recipe
from dqc.io import progress
from dqc.quant_methods import METHODS
from dqc.speedups import EXAMPLE

CATEGORY = "dqc"
FOLDERS = ("diffusion_models", "diffusers")
# ComfyUI unloads other models to leave so much for quantizing, which takes a few rows at a time.
WORKING_BYTES = 2**30
PROGRESS_STEPS = 1000


class DqcLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="DqcLoader",
            display_name="Load Diffusion Model (dqc)",
            category=CATEGORY,
            description="Loads a dqc checkpoint, or quantizes a model as it loads.",
            inputs=[
                io.Combo.Input("model_name", options=list(_models()), tooltip="A file, or a checkpoint's folder."),
                io.Combo.Input("method", options=["none", *METHODS], tooltip="A checkpoint needs none."),
                io.String.Input("recipe", multiline=True, default="", tooltip="Any other keys of a recipe, as YAML."),
                io.String.Input(
                    "config",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="If dqc cannot tell what a file is: the hub id or the folder of its diffusers model.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model_name: str, method: str, recipe: str, config: str = "") -> Any:
        if (path := _models().get(model_name)) is None:
            raise DqcError(f"There is no {model_name} in models/{FOLDERS[0]}. Refresh the page, and choose again.")
        parsed, device = typed_recipe(recipe, method), comfy.model_management.get_torch_device()
        if not comfy.model_management.is_device_cpu(device):
            comfy.model_management.free_memory(WORKING_BYTES, device)
        with progress.watched_by(_progress_bar):
            denoiser = load_denoiser(path, parsed, device, config.strip())
        attachment = Attachment(denoiser.skeleton, denoiser.component, denoiser.speedups, denoiser.tuned_for)
        return io.NodeOutput(attach(build_patcher(denoiser), attachment))


class DqcSpeedups(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="DqcSpeedups",
            display_name="Speed-ups (dqc)",
            category=CATEGORY,
            description="Applies a recipe's step cache, quantized attention and sparse attention to any model.",
            inputs=[
                io.Model.Input("model"),
                io.String.Input("recipe", multiline=True, default=EXAMPLE, tooltip="A recipe, as YAML."),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, recipe: str) -> Any:
        parsed = typed_recipe(recipe)
        if not any(part.speedups for part in (parsed, *parsed.components.values())):
            raise DqcError(f"The recipe names no speed-up. Add one, such as `{EXAMPLE}`, or bypass this node.")
        if parsed.method != "none" or parsed.overrides or parsed.wide_steps or parsed.components:
            warn_once("Speed-ups (dqc) changes no weights. To quantize them, give the recipe to dqc's loader instead.")
        return io.NodeOutput(with_recipe(model, parsed))


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type]:
        return [DqcLoader, DqcSpeedups]


def _models() -> dict[str, Path]:
    return find_models(path for folder in FOLDERS for path in folder_paths.get_folder_paths(folder))


@contextmanager
def _progress_bar(description: str, total: float) -> Iterator[progress.Advance]:
    bar, done = comfy.utils.ProgressBar(PROGRESS_STEPS), 0.0

    def advance(amount: float) -> None:
        nonlocal done
        done += amount
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(int(PROGRESS_STEPS * done / max(total, 1)))

    yield advance
