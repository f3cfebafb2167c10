"""Merge LoRAs and their kin (LoCon, LoHa, LoKr, DoRA) into weights as those are read, before they are quantized.

request   what the user asked for: a file, a scale and a component
keys      a file's keys, in any trainer's spelling, grouped by layer
updates   what a layer's tensors mean, as lazy `matrices`; `scaling` finds alpha
names     which rows of which tensor a layer stands for; `converted` asks diffusers about other families
placing   which component each part of a file goes to; `fitting` tries one
merging   the changed tensors
"""

from dqc.checkpoint.lora.merging import MergedTensor, ModelChanges, with_loras
from dqc.checkpoint.lora.placing import describe_loras, read_changes
from dqc.checkpoint.lora.request import Lora, Loras, files_and_scales, parse_loras

__all__ = [
    "Lora",
    "Loras",
    "MergedTensor",
    "ModelChanges",
    "describe_loras",
    "files_and_scales",
    "parse_loras",
    "read_changes",
    "with_loras",
]
