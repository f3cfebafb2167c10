"""`from_pretrained`'s `device_map`, planned and carried out by accelerate with the sizes of the quantized layers."""

from __future__ import annotations

from typing import Any

import accelerate
import torch
from torch import nn

from dqc.backends.hardware import parse_device
from dqc.errors import DqcError
from dqc.layers import quant_layers
from dqc.layers.folded import BASIS, folded_layers
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import load_into_memory, ready_to_stream
from dqc.models import structure
from dqc.models.components import ALONE
from dqc.planning import convert

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
DISK = "disk"
# Module -> its device, or "disk".
DeviceMap = dict[str, Any]


def load_onto(
    load_plan: LoadPlan, pin: tuple[str, ...], device_map: Any, max_memory: Any, offload_folder: Any
) -> nn.Module:
    """A model that is split is quantized on the CPU, and whole in its memory, before its parts are moved."""
    if device_map is None:
        return load_into_memory(load_plan, torch.device("cpu"), pin)
    if isinstance(device_map, dict) or device_map in STRATEGIES:  # The sizes depend on the fold's rank.
        load_plan = ready_to_stream(load_plan, torch.device("cpu"))
    device_map = _resolved(device_map, load_plan, max_memory)
    if DISK in device_map.values() and offload_folder is None:
        raise DqcError("Part of the model goes to disk under this device_map. Name an offload_folder for it.")
    devices = [parse_device(place) for place in dict.fromkeys(device_map.values()) if place != DISK]
    if len(set(devices)) == 1 and DISK not in device_map.values():
        model = load_into_memory(load_plan, devices[0], pin)
    else:
        cpu = torch.device("cpu")
        model = load_into_memory(load_plan, cpu, ())
        convert.choose_backends(model, pin, next((device for device in devices if device != cpu), cpu))
    return accelerate.dispatch_model(model, device_map, offload_dir=offload_folder)


def _resolved(device_map: Any, load_plan: LoadPlan, max_memory: Any) -> DeviceMap:
    if not isinstance(device_map, dict) and device_map not in STRATEGIES:
        return {"": parse_device(device_map)}
    skeleton = load_plan.stream(ALONE).model
    if isinstance(device_map, dict):
        if folded_layers(skeleton) and "" not in device_map:
            device_map = {BASIS: next((place for place in device_map.values() if place != DISK), "cpu")} | device_map
        try:
            accelerate.utils.check_device_map(skeleton, device_map)
        except ValueError as error:
            raise DqcError(f"{error!s:.300}. Add their modules to it.") from error
        return device_map
    whole = (*structure.repeated_blocks(skeleton).values(), *quant_layers(skeleton).values())
    unsplit = sorted({*(getattr(skeleton, "_no_split_modules", None) or ()), *(type(part).__name__ for part in whole)})
    if device_map != "sequential":
        low_zero = device_map == "balanced_low_0"
        max_memory = accelerate.utils.get_balanced_memory(skeleton, max_memory, unsplit, low_zero=low_zero)
    return accelerate.infer_auto_device_map(skeleton, max_memory, unsplit)
