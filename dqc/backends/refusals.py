"""Why a backend cannot take a problem. A backend names the formats that it knows, and refuses the rest."""

from __future__ import annotations

import sys
from collections.abc import Collection
from enum import IntEnum
from typing import Self

import torch

from dqc.backends import hardware
from dqc.quant_methods import QuantSpec, Scheme
from dqc.quant_methods.methods import MX_BLOCK

# What dqc's own kernels can decode.
KERNEL_ELEMENTS = ("int8", "e4m3", "e2m1")
KERNEL_SCALES = ("fp32", "e8m0_up", "e8m0_floor", "e8m0_best", "e4m3", "e4m3_best")
_MX_SCALES = ("e8m0_up", "e8m0_floor", "e8m0_best")


class Cause(IntEnum):
    """In the order that they are tested, so the backend with the highest came closest to running."""

    FORMAT = 0
    DEVICE = 1  # It is for another kind of processor.
    MACHINE = 2  # The processor is too old, or a library is missing.
    LAYER = 3  # The layer's size or dtype.


class Refusal(str):
    """The text is for people and follows the backend's name, as in "needs a CPU". Code reads `cause`."""

    cause: Cause

    def __new__(cls, cause: Cause, reason: str) -> Self:
        refusal = super().__new__(cls, reason)
        refusal.cause = cause
        return refusal


def format_refusal(
    scheme: Scheme, elements: Collection[str] = KERNEL_ELEMENTS, scales: Collection[str] = KERNEL_SCALES
) -> Refusal | None:
    if scheme.element in elements and scheme.scale in scales:
        return None
    return Refusal(Cause.FORMAT, f"has no kernel for {scheme.element} codes with {scheme.scale} scales")


def block_fp8_refusal(spec: QuantSpec) -> Refusal | None:
    layouts = [s and (s.element, s.scale, *_blocks(s)) for s in _sides(spec)]
    if layouts == [("e4m3", "fp32", 128, 128, None), ("e4m3", "fp32", 1, 128, None)]:
        return None
    return Refusal(Cause.FORMAT, "needs FP8 weights in blocks of 128×128, and FP8 activations in blocks of 1×128")


def mx_refusal(spec: QuantSpec) -> Refusal | None:
    def is_mx(scheme: Scheme) -> bool:
        return not format_refusal(scheme, ("e4m3", "e2m1"), _MX_SCALES) and _blocks(scheme) == (1, MX_BLOCK, None)

    if all(scheme and is_mx(scheme) for scheme in _sides(spec)):
        return None
    return Refusal(Cause.FORMAT, "needs MX weights and activations, with single scales")


def is_nvfp4(spec: QuantSpec) -> bool:
    blocks = (1, 16, (0, 0)), (1, 16, (1, 0))
    return all(
        s and not format_refusal(s, ("e2m1",), ("e4m3", "e4m3_best")) and _blocks(s) in blocks for s in _sides(spec)
    )


def card_refusal(device: torch.device, least: tuple[int, int], only: bool = False) -> Refusal | None:
    """With `only`, later generations than `least`'s are refused too."""
    capability = hardware.cuda_capability(device)
    if capability >= least and (capability[0] == least[0] or not only):
        return None
    reason = "needs an NVIDIA card of compute capability {}.{}".format(*least) + ("" if only else " or later")
    return Refusal(Cause.MACHINE if device.type == "cuda" else Cause.DEVICE, reason)


def triton_refusal(device: torch.device, least: tuple[int, int], only: bool = False) -> Refusal | None:
    if refusal := card_refusal(device, least, only):
        return refusal
    return None if hardware.triton_version() else Refusal(Cause.MACHINE, f"needs Triton: {_triton_command()}")


def missing_triton(device: torch.device) -> str | None:
    """For a card that could run Triton's kernels and lacks it: what that costs, and the cure."""
    if card_refusal(device, (8, 0)) or hardware.triton_version():
        return None
    return (
        "Triton is missing. So each layer quantizes its input in several passes instead of one, weights of under 8 "
        f"bits are decoded whole on each call, and neither compile_blocks nor dqc's attention runs: {_triton_command()}"
    )


def _triton_command() -> str:
    return "pip install triton-windows" if sys.platform == "win32" else "pip install triton"


def _sides(spec: QuantSpec) -> tuple[Scheme, Scheme | None]:
    return spec.weights, spec.activations


def _blocks(scheme: Scheme) -> tuple[int, int, tuple[int, int] | None]:
    return scheme.block_rows, scheme.block_columns, scheme.outer_block
