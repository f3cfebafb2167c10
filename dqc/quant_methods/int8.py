"""Symmetric 8-bit integers. -128 is never written, so that negation is exact."""

from __future__ import annotations

import torch
from torch import Tensor

from dqc.quant_methods.element import Element, register

LARGEST = 127.0


def _round_(values: Tensor) -> Tensor:
    return values.round_().clamp_(-LARGEST, LARGEST)


def _encode(values: Tensor) -> Tensor:
    return _round_(values).to(torch.int8)


def _decode(codes: Tensor) -> Tensor:
    return codes.float()


INT8 = register(Element("int8", 8, LARGEST, torch.int8, _round_, _encode, _decode))
