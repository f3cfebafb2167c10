"""`--quantization dqc` for SGLang's diffusion server. See docs/hosts.md.

SGLang has no registry of quantization methods, so the plugin wraps a few of its functions through its own hooks.
Calls that involve nothing of dqc's pass through them unchanged.
"""

from __future__ import annotations

import pkgutil
from functools import partial
from typing import Any

RUNTIME = "sglang.multimodal_gen.runtime"
LOADERS = "loader.component_loaders.component_loader"
# SGLang's function -> the one here that is called in its place, with SGLang's as its first argument.
HOOKS = {
    "layers.quantization.get_quantization_config": "config:config_class",
    f"{LOADERS}.ComponentLoader.load": "loader:load_component",
    f"{LOADERS}.WeightOverrideComponentLoader.load_state_dict_model": "loader:load_denoiser",
    "pipelines_core.build_pipeline": "loader:build_pipeline",
    "post_training.weights_updater.WeightsUpdater.update_weights_from_disk": "updates:update_weights",
    "post_training.weights_updater.WeightsUpdater.update_weights_from_tensor": "updates:update_weights",
    "layers.lora.linear.wrap_with_lora_layer": "layers:wrap_with_lora",
    "pipelines_core.stages.denoising.DenoisingStage._run_denoising_step": "steps:run_step",
}


def register() -> None:
    """SGLang calls this in each of its processes, through the entry point `sglang.multimodal_gen.plugins`."""
    from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType

    for target, hook in HOOKS.items():
        HookRegistry.register(f"{RUNTIME}.{target}", partial(_call, hook), HookType.AROUND)


def _call(hook: str, /, *args: Any, **kwargs: Any) -> Any:
    """Hooks are imported late, because a worker must set up its device before it imports SGLang's layers."""
    return pkgutil.resolve_name(f"{__name__}.{hook}")(*args, **kwargs)
