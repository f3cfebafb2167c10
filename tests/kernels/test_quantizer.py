"""The quantizer against its twin, bit for bit: on a GPU if there is one, else as PTX for each kind of card."""

import math
from dataclasses import astuple, replace

import pytest
import torch

from dqc.backends import hardware
from dqc.quant_methods import spec_for
from dqc.quant_methods.rotation import rotate
from dqc.quant_methods.scheme import StaticScheme
from tests.support.models import SPECS
from tests.support.ptx import executing_ptx
from tests.support.ptx.cards import CAPABILITIES, on_any_gpu, on_cards

pytest.importorskip("triton")
from dqc.kernels.gpu import quantize

# sm80 has no FP8 instructions, and so takes a path of its own.
WITH_AMPERE = (80, *CAPABILITIES)


def static(method, scale):
    spec = spec_for(method, rotation=0)
    plain = replace(spec, static_activations=True).matmul().activations
    return StaticScheme(*astuple(plain), torch.full((1, 1), scale))


def covered_schemes():
    """Each once, by the name of the first recipe that has it."""
    names = {}
    for recipe, spec in SPECS.items():
        for name, scheme in ((recipe, spec.activations), (f"{recipe}-weights", spec.weights)):
            if scheme and quantize.covers(scheme, 1):
                names.setdefault(scheme, name)
    return {name: scheme for scheme, name in names.items()}


DYNAMIC = covered_schemes() | {
    "int8-unrotated": spec_for("int8", rotation=0).activations,
    "mxfp4-floor": spec_for("mxfp4", scale_rounding="floor").weights,
    "mxfp4-dual": spec_for("mxfp4", dual_scale=True).activations,
}
STATIC = {
    "fp8-static": static("fp8", 0.007),
    "int8-static": static("int8", 0.02),
    "nvfp4-static": static("nvfp4", 0.001),
}
SCHEMES = DYNAMIC | STATIC
EVERY_SCHEME = [(name,) for name in SCHEMES]


def on_device(scheme, device):
    is_static = isinstance(scheme, StaticScheme)
    return StaticScheme(*astuple(scheme)[:-1], scheme.tensor_scale.to(device)) if is_static else scheme


def can_store(scheme, device):
    """Before sm89 Triton has no FP8 tensors, and no backend wants one. Rounding to FP8's values works there too."""
    return hardware.cuda_capability(device) >= (8, 9) or "e4m3" not in (scheme.element, scheme.scale)


def assert_gives_the_twins_bits(x, scheme, device):
    assert quantize.covers(scheme, x.shape[1])
    twin, operands = scheme.quantize(x), (x.to(device), on_device(scheme, device))
    assert torch.equal(quantize.traced_fake_quantize(*operands).cpu(), twin.dequantize(x.dtype))
    if can_store(scheme, device):
        ours = quantize.traced_quantize(*operands)
        assert torch.equal(ours.codes.cpu().view(torch.uint8), twin.codes.view(torch.uint8))
        # A static scale may be stored once, or for each row.
        assert (ours.scales.cpu().view(torch.uint8) == twin.scales.view(torch.uint8)).all()
        assert torch.equal(ours.dequantize().cpu(), twin.dequantize())


@on_any_gpu(
    "name",
    EVERY_SCHEME,
    quick=[(89, "fp8"), (89, "nvfp4"), (90, "fp8-static"), (90, "int8-unrotated"), (90, "mxfp4"), (80, "fp8")],
    slow=[(89,), (90, "fp8"), (80, "nvfp4")],
    capabilities=WITH_AMPERE,
)
def test_the_codes_are_the_twins_even_on_ties(gpu, name):
    scheme, x = SCHEMES[name], torch.randn(8, 1100).bfloat16().float()
    # A largest value with 7 or 127 in its mantissa puts many quotients exactly between two codes.
    x[0, 0], x[1, 0] = 7, 127 / 16
    x[2, :40], x[2, 1] = 0, -0.0
    x[3] *= 1e-25
    x[4, 5] = 1e38 if name in STATIC else 30
    assert_gives_the_twins_bits(x, scheme, gpu)


@on_any_gpu(
    "name columns",
    [(name, columns) for name in DYNAMIC for columns in (1, 77, 1100)],
    quick=[(90, "fp8", 77)],
    slow=[(90, name, 77) for name in ("int8", "mxfp8", "nvfp4", "fp8-block")] + [(89, "mxfp4", 1)],
)
def test_extreme_values_in_strided_views_give_the_twins_bits(gpu, name, columns):
    x = torch.randn(7, columns + 5) * (10 * torch.randn(7, 1)).exp()
    x[0], x[1, 3], x[2] = 0, torch.finfo(torch.float32).max, (torch.arange(columns + 5) % 25 - 12) / 2
    for view in (x[:, 3:-2], x.T.contiguous().T[:, :columns]):
        assert_gives_the_twins_bits(view, DYNAMIC[name], gpu)


@on_any_gpu(
    "name columns",
    [
        *((name, 3072) for name in ("fp8", "int8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp4", "nvfp4")),
        ("int8", 13824),
    ],
    quick=[(89, "fp8")],
    slow=[(90, "nvfp4")],
)
def test_bf16_at_the_widths_of_real_models_gives_the_twins_bits(gpu, name, columns):
    assert_gives_the_twins_bits(torch.randn(12, columns).bfloat16(), SCHEMES[name], gpu)


@on_any_gpu(
    "method columns",
    [("int8", 256), ("mxfp8", 192), ("mxfp4", 768), ("nvfp4", 768)],
    quick=[(90, "int8")],
    slow=[(89,)],
)
def test_wide_rotations_give_the_twins_bits(gpu, method, columns):
    scheme, x = spec_for(method, rotation=256).activations, torch.randn(2, columns)
    assert torch.equal(quantize.traced_fake_quantize(x.to(gpu), scheme).cpu(), scheme.fake_quantize(x))


@on_any_gpu("columns", [(12,), (48,), (192,), (1280,)], quick=[(89, 48)], slow=[(90,)])
def test_rotating_alone_gives_the_twins_bits(gpu, columns):
    x = torch.randn(2, columns)
    assert torch.equal(quantize.triton_rotate(x.to(gpu), 256).cpu(), rotate(x, 256))


@on_any_gpu(
    "name",
    EVERY_SCHEME,
    quick=[(89, "fp8"), (90, "mxfp4")],
    slow=[(89, "int8"), (89, "nvfp4"), (89, "fp8-tensor"), (89, "fp8-static"), (80, "fp8")],
    capabilities=WITH_AMPERE,
)
def test_no_nan_or_inf_is_hidden(gpu, name):
    """A scale that is made from such a value spreads it over its block."""
    x = torch.tensor([[math.nan, 1], [math.inf, 1]], dtype=torch.float16, device=gpu)
    scheme, columns = on_device(SCHEMES[name], gpu), 1 if name in STATIC else 2
    assert quantize.traced_fake_quantize(x, scheme)[:, :columns].isnan().all()
    if can_store(scheme, gpu):
        assert quantize.traced_quantize(x, scheme).dequantize()[:, :columns].isnan().all()


@on_cards(slow=[(90,)])
def test_the_last_row_of_a_tensor_with_more_than_2_to_the_31_values(capability):
    """Memory that is never touched costs nothing."""
    x, scheme = torch.empty(160_000, 13824, dtype=torch.bfloat16), SCHEMES["int8-unrotated"]
    x[-1] = torch.randn(13824)
    with executing_ptx(capability, last_blocks=1):
        assert torch.equal(quantize.traced_quantize(x, scheme).codes[-1], scheme.quantize(x[-1:]).codes[0])
