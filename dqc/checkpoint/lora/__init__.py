"""Merge LoRAs and their kin (LoCon, LoHa, LoKr, DoRA) into weights as those are read, before they are quantized.

In the order that a file passes through them:

request    what the user asked for: a file, a scale and a component
reading    a file as updates to layers: `keys` knows the trainers' spellings, `updates` the formulas,
           and `header` what the file says about alpha and its layout
placing    which component each part of the file goes to: `names` knows diffusers' and the makers' names
merging    the changed tensors, as lazy `matrices`
"""

from dqc.checkpoint.lora.merging import MergedTensor, ModelChanges, with_loras
from dqc.checkpoint.lora.placing import describe_loras, read_changes
from dqc.checkpoint.lora.request import Lora, Loras, parse_loras

__all__ = [
    "Lora",
    "Loras",
    "MergedTensor",
    "ModelChanges",
    "describe_loras",
    "parse_loras",
    "read_changes",
    "with_loras",
]
