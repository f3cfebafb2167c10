"""What gets timed: one forward of a denoiser, real or with random weights in a known architecture's shape."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dqc import api
from dqc.checkpoint.location import HubOptions, Replacements
from dqc.checkpoint.single_file import open_source
from dqc.errors import DqcError
from dqc.generation.generator import Generator
from dqc.generation.sampling import Sampling
from dqc.models import classes
from dqc.models.components import denoisers_of

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    description: str
    model: nn.Module
    kwargs: Inputs
    args: tuple[Any, ...] = ()

    def forward(self, model: nn.Module, dtype: torch.dtype) -> Callable[[], Tensor]:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() and tensor.ndim > 1 else tensor

        args, kwargs = tree_map_only(Tensor, cast, (self.args, self.kwargs))
        return lambda: model(*args, **kwargs)[0]


def _flux_inputs(config: Any, side: int, text: int) -> Inputs:
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(side).float(), torch.arange(side).float())
    return {
        "hidden_states": torch.randn(1, side * side, config.in_channels),
        "encoder_hidden_states": torch.randn(1, text, config.joint_attention_dim),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]) if config.guidance_embeds else None,
        "img_ids": grid,
        "txt_ids": torch.zeros(text, 3),
    }


def _qwen_inputs(config: Any, side: int, text: int) -> Inputs:
    return {
        "hidden_states": torch.randn(1, side * side, config.in_channels),
        "encoder_hidden_states": torch.randn(1, text, config.joint_attention_dim),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, side, side)]],
    }


def _wan_inputs(config: Any, side: int, text: int) -> Inputs:
    return {
        "hidden_states": torch.randn(1, config.in_channels, 21, 2 * side, 2 * side),
        "encoder_hidden_states": torch.randn(1, text, config.text_dim),
        "timestep": torch.tensor([500]),
    }


@dataclass(frozen=True)
class Architecture:
    class_name: str
    inputs: Callable[[Any, int, int], Inputs]
    # Tokens along one side of the picture, and tokens of text.
    side: int
    text: int
    depths: dict[str, int]
    # What departs from the class's defaults.
    config: dict[str, Any] = field(default_factory=dict)

    def build(self, name: str, device: torch.device, dtype: torch.dtype, blocks: int | None = None) -> Workload:
        """With `blocks`, about that many, in the architecture's own mix of kinds."""
        share = 1 if blocks is None else blocks / sum(self.depths.values())
        depths = {key: depth and max(round(depth * share), 1) for key, depth in self.depths.items()}
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            with classes.default_dtype(dtype):
                model = classes.find_class("diffusers", self.class_name)(**self.config, **depths).eval()
            inputs = self.inputs(model.config, self.side, self.text)
        return Workload(f"{name}, {sum(depths.values())} blocks, random weights", model.to(device), inputs)


_FLUX = "FluxTransformer2DModel"
_SMALL = {"num_attention_heads": 12, "joint_attention_dim": 1024, "pooled_projection_dim": 256}
_TINY = {"num_attention_heads": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32}
ARCHITECTURES = {
    "flux": Architecture(
        _FLUX, _flux_inputs, 64, 512, {"num_layers": 19, "num_single_layers": 38}, {"guidance_embeds": True}
    ),
    "flux-small": Architecture(_FLUX, _flux_inputs, 16, 64, {"num_layers": 1, "num_single_layers": 2}, _SMALL),
    "flux-tiny": Architecture(_FLUX, _flux_inputs, 6, 8, {"num_layers": 1, "num_single_layers": 1}, _TINY),
    "qwen-image": Architecture("QwenImageTransformer2DModel", _qwen_inputs, 64, 512, {"num_layers": 60}),
    "wan": Architecture("WanTransformer3DModel", _wan_inputs, 40, 512, {"num_layers": 40}),
}


def flux_block(device: torch.device, dtype: torch.dtype) -> Workload:
    """One single-stream block, between embedders that cost next to nothing. A CPU gets a small picture's tokens."""
    side, text = (20, 64) if device.type == "cpu" else (64, 512)
    embedders = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    architecture = Architecture(_FLUX, _flux_inputs, side, text, {"num_layers": 0, "num_single_layers": 1}, embedders)
    description = f"One block of FLUX.1's real width, with random weights and {side * side + text:,} tokens,"
    return replace(architecture.build("flux", device, dtype), description=description)


class _CapturedError(DqcError):
    """Stops the pipeline at its denoiser's first call."""


def from_pipeline(
    model: str, device: torch.device, dtype: torch.dtype, arguments: Inputs, components: Replacements | None = None
) -> Workload:
    """A real model's denoiser, with the inputs that its pipeline gives it."""
    sampling = Sampling.of(open_source(model, HubOptions(components=components)), arguments=arguments)
    pipe = api.load(model, device=device, dtype=dtype, components=components)
    captured: list[Workload] = []

    def capture(denoiser: nn.Module, args: tuple[Any, ...], kwargs: Inputs) -> None:
        captured.append(Workload(model, denoiser, kwargs, args))
        raise _CapturedError

    denoisers = denoisers_of(pipe).values()
    hooks = [denoiser.register_forward_pre_hook(capture, with_kwargs=True) for denoiser in denoisers]
    with suppress(_CapturedError):
        Generator(pipe, sampling, device, dtype).generate(sampling.samples[0])
    for hook in hooks:
        hook.remove()
    if not captured:
        raise DqcError(f"{model} called no denoiser that dqc knows, so there is nothing to time.")
    return captured[0]
