"""The methods that users name, and the options that vary them."""

from __future__ import annotations

from dataclasses import replace

from dqc.quant_methods import fp4, fp8, int8
from dqc.quant_methods.rotation import GROUPS
from dqc.quant_methods.scheme import WHOLE, Scheme
from dqc.quant_methods.spec import QuantSpec
from dqc.quant_methods.trellis_code import TRELLIS_CODES

MX_BLOCK = 32
# As activations get them: a token never shares a scale with another, so a picture does not depend on its batch.
METHODS = {
    "fp8": Scheme(fp8.E4M3.name, "fp32", 1, WHOLE),
    "int8": Scheme(int8.INT8.name, "fp32", 1, WHOLE),
    "mxfp8": Scheme(fp8.E4M3.name, "e8m0_up", 1, MX_BLOCK),
    "mxfp4": Scheme(fp4.E2M1.name, "e8m0_up", 1, MX_BLOCK),
    "nvfp4": Scheme(fp4.E2M1.name, "e4m3", 1, 16, outer_block=(1, WHOLE)),
    **{f"w{code.bits}a8": Scheme(name, "fp32", 1, WHOLE) for name, code in TRELLIS_CODES.items()},
}
# FP8's other scale layouts: (weight block, activation block).
GRANULARITIES = {"tensor": ((WHOLE, WHOLE), (WHOLE, WHOLE)), "block": ((128, 128), (1, 128))}
DUAL_SCALE_BLOCK = (1, 512)


def spec_for(
    method: str,
    activations: str | None = None,
    granularity: str = "channel",
    scale_rounding: str = "best",
    dual_scale: bool = False,
    rotation: int | None = None,
) -> QuantSpec:
    """`activations` is a method, "none", or None for the same as the weights. `rotation` is None for the default."""
    if rotation is None:
        rotation = GROUPS[0] if METHODS[method].is_rotated_by_default else 0

    def scheme(name: str, is_activation: bool) -> Scheme:
        result = replace(METHODS[name].decoded if is_activation else METHODS[name], rotation=rotation)
        if granularity in GRANULARITIES:
            rows, columns = GRANULARITIES[granularity][is_activation]
            result = replace(result, block_rows=rows, block_columns=columns)
        # Only weights have the time to search for a scale.
        if name.startswith("mx") and not (is_activation and scale_rounding == "best"):
            result = replace(result, scale=f"e8m0_{scale_rounding}")
        if name == "nvfp4" and not is_activation:
            result = replace(result, scale="e4m3_best", outer_block=(WHOLE, WHOLE))
        return replace(result, outer_block=DUAL_SCALE_BLOCK) if dual_scale and name == "mxfp4" else result

    inputs = None if activations == "none" else scheme(activations or method, is_activation=True)
    return QuantSpec(method, scheme(method, is_activation=False), inputs)


def activation_methods(method: str) -> list[str]:
    """What the `activations` of a method's recipe may name, besides none."""
    if method not in METHODS:
        return []
    is_mx = method.startswith("mx")
    partners = METHODS[method], METHODS[method].decoded
    return [name for name, scheme in METHODS.items() if scheme in partners or (is_mx and name.startswith("mx"))]


def spec_with_wide_steps(spec: QuantSpec, steps: tuple[int, ...], activations: str) -> QuantSpec:
    """On those steps MXFP4 activations can take a wider format. All others are left unquantized."""
    is_mxfp4 = spec.activations and spec.activations.element == "e2m1" and spec.activations.scale.startswith("e8m0")
    wide = replace(METHODS[activations], rotation=spec.weights.rotation) if activations != "none" and is_mxfp4 else None
    return replace(spec, wide_steps=steps, wide_activations=wide)
