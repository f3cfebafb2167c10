"""The quantizer's two-level and static scales, and the instructions that it uses only on a card."""

import math
from collections import defaultdict
from dataclasses import astuple, replace

import numpy as np
import pytest
import torch

from dqc.quant_methods import spec_for
from dqc.quant_methods.scheme import StaticScheme

pytest.importorskip("triton")
import triton.language as tl
from triton.runtime import interpreter

from dqc.kernels.gpu import launch, quantize

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, inside the interpreter


def static(method, scale):
    spec = spec_for(method, rotation=0)
    plain = replace(spec, static_activations=True).matmul().activations
    return StaticScheme(*astuple(plain), torch.full((1, 1), scale))


SCHEMES = {
    "fp8": spec_for("fp8").activations,
    "int8": spec_for("int8", rotation=0).activations,
    "fp8-tensor": spec_for("fp8", granularity="tensor").activations,
    "fp8-block": spec_for("fp8", granularity="block").activations,
    "nvfp4": spec_for("nvfp4").activations,
    "mxfp4-dual": spec_for("mxfp4", dual_scale=True).activations,
    "fp8-static": static("fp8", 0.007),
    "int8-static": static("int8", 0.02),
    "nvfp4-static": static("nvfp4", 0.001),
}


@pytest.fixture(params=["portable", "sm90"], autouse=True)
def instructions(request, monkeypatch):
    """For sm90, the interpreter is given a true FMA, and FP8 conversions that round and saturate as PTX's do."""
    if request.param == "portable" or DEVICE.type == "cuda":
        return
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def fma(self, x, y, z):
        return handle((x.data.astype(np.longdouble) * y.data + z.data).astype(np.float32), z.dtype.scalar)

    def convert(self, source, kind, *rounding):
        values = torch.from_numpy(source.data.copy())
        if kind.scalar == tl.float8e4nv:
            return handle(values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), kind.scalar)
        return handle(values.view(torch.float8_e4m3fn).float().numpy(), kind.scalar)

    widen = builder.create_fp_ext
    monkeypatch.setattr(builder, "create_fma", fma)
    monkeypatch.setattr(builder, "create_fp_to_fp", convert)
    monkeypatch.setattr(builder, "create_fp_ext", lambda *a: (convert if a[1].dtype.is_fp8() else widen)(*a))
    monkeypatch.setattr(launch, "_cards", defaultdict(lambda: launch.INTERPRETER._replace(capability=90)))


def on_device(scheme):
    is_static = isinstance(scheme, StaticScheme)
    return StaticScheme(*astuple(scheme)[:-1], scheme.tensor_scale.to(DEVICE)) if is_static else scheme


@pytest.mark.parametrize("name", SCHEMES)
def test_the_codes_are_the_twins_even_on_ties(name):
    scheme, x = SCHEMES[name], torch.randn(5, 1100).bfloat16().float()
    # A largest value with 7 or 127 in its mantissa puts many quotients exactly between two codes.
    x[0, 0], x[1, 0], x[2, :40], x[2, 1], x[3] = 7, 127 / 16, 0, -0.0, x[3] * 1e-25
    x[4, 5] = 1e38 if isinstance(scheme, StaticScheme) else 30
    assert quantize.covers(scheme, x.shape[1])
    twin, ours = scheme.quantize(x), quantize.quantize(x.to(DEVICE), on_device(scheme))
    assert torch.equal(ours.codes.cpu().view(torch.uint8), twin.codes.view(torch.uint8))
    assert torch.equal(ours.dequantize().cpu(), twin.dequantize())
    assert torch.equal(quantize.fake_quantize(x.to(DEVICE), on_device(scheme)).cpu(), twin.dequantize())


@pytest.mark.parametrize("name", SCHEMES)
def test_no_nan_or_inf_is_hidden(name):
    x, scheme = torch.tensor([[math.nan, 1], [math.inf, 1]], device=DEVICE), on_device(SCHEMES[name])
    assert quantize.quantize(x, scheme).dequantize()[:, 0].isnan().all()
    assert quantize.fake_quantize(x, scheme)[:, 0].isnan().all()
