"""The W8A8 convolution: its reference against torch's own convolution, and each kernel against that reference."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from dqc.backends.convolution.kernels import EMULATED, NATIVE, TRITON_TILINGS
from dqc.backends.convolution.problem import ConvolutionProblem, Trial
from dqc.kernels.convolution import UPSAMPLING, Geometry, Norm, Operands, empty_result, reference_convolution
from dqc.kernels.cpu import convolution as cpu
from dqc.quant_methods import spec_for
from dqc.quant_methods.rotation import group_for, rotate
from tests.support.models import relative_error
from tests.support.ptx.cards import on_any_gpu, on_cards

CPU_KERNELS = [kernel for kernel in NATIVE if kernel not in TRITON_TILINGS]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
PICTURE = Geometry((1, 3, 3), (1, 1, 1), (1, 1, 1), (0, 1, 1), (0, 1, 1))
# Name -> geometry, the input's shape, output channels, the norm's groups and the dtype.
LAYERS = {
    "resnet": (PICTURE, (2, 1, 11, 13, 128), 40, 32, BF16),
    "upsampler": (UPSAMPLING, (1, 1, 5, 7, 64), 136, None, FP16),
    "causal": (PICTURE._replace(taps=(3, 3, 3), before=(2, 1, 1)), (1, 3, 4, 6, 96), 16, 0, BF16),
    "uneven": (Geometry((2, 2, 3), (2, 1, 3), (2, 2, 1), (3, 0, 2), (3, 1, 0)), (2, 3, 6, 9, 7), 5, None, FP32),
    "7×7": (PICTURE._replace(taps=(1, 7, 7), before=(0, 3, 3), after=(0, 3, 3)), (1, 1, 5, 9, 16), 3, None, FP32),
    "deep": (Geometry((1, 1, 1), (1, 1, 1), (1, 1, 1), (0, 0, 0), (0, 0, 0)), (1, 1, 3, 50, 512), 32, None, BF16),
}


def operands_for(geometry, shape, out_channels, groups=None, dtype=FP32, device="cpu"):
    """A layer with a norm gets a residual too."""
    channels = shape[-1]

    def normal(*sizes):
        return torch.randn(sizes).to(device, dtype)

    columns = geometry.zoom**2 * torch.Size(geometry.taps).numel() * channels
    codes = torch.randint(-127, 128, (out_channels, columns), dtype=torch.int8).to(device)
    scales = normal(out_channels, 1).float().exp() / (127 * columns**0.5)
    x = normal(*shape) * normal(*shape[:-1], 1).exp() + 0.5
    operands = Operands(x, codes, scales, normal(out_channels) / 8, group_for(256, channels), geometry)
    if groups is None:
        return operands
    norm = Norm(normal(channels) * (1 if groups else channels**0.5), normal(channels), groups, 1e-6)
    return operands._replace(norm=norm, residual=normal(*empty_result(operands).shape) / 8)


def assert_gives_the_reference(kernel, operands):
    if refusal := kernel.refusal(ConvolutionProblem.of(operands)):
        pytest.skip(f"{kernel.name} {refusal}")
    expected = reference_convolution(operands._replace(x=operands.x.float()))
    actual = kernel.convolve(operands)
    assert (actual.shape, actual.dtype) == (expected.shape, operands.x.dtype)
    assert relative_error(actual, expected) < max(torch.finfo(actual.dtype).eps, 2e-3 if operands.norm else 2e-6)


@st.composite
def layers(draw):
    def triple(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(3))

    geometry = Geometry(triple(1, 3), triple(1, 3), triple(1, 2), triple(0, 3), triple(0, 2))
    geometry = UPSAMPLING if draw(st.integers(0, 4)) == 0 else geometry
    reach = [gap * (taps - 1) + 1 for taps, gap in zip(geometry.taps, geometry.dilation, strict=True)]
    lengths = [least + draw(st.integers(0, most)) for least, most in zip(reach, (1, 18, 55), strict=True)]
    return geometry, (draw(st.integers(1, 2)), *lengths, draw(st.integers(1, 36))), draw(st.integers(1, 35))


@pytest.mark.parametrize("name", ["resnet", "causal", "uneven"])
def test_the_reference_is_torchs_convolution_of_pixels_that_are_rounded_one_by_one(name):
    operands = operands_for(*LAYERS[name][:4])
    x, codes, scales, bias, group, geometry, norm, residual = operands
    if norm and norm.groups:
        x = F.silu(F.group_norm(x.movedim(-1, 1), norm.groups, norm.weight, norm.bias, norm.eps)).movedim(1, -1)
    elif norm:
        x = F.silu(x / x.norm(dim=-1, keepdim=True) * norm.weight + norm.bias)
    pixels = rotate(x.flatten(0, 3), group).view(x.shape)
    step = pixels.abs().amax(-1, keepdim=True) / 127
    padding = [side for axis in (2, 1, 0) for side in (geometry.before[axis], geometry.after[axis])]
    padded = F.pad(((pixels / step).round() * step).movedim(-1, 1), padding)
    weight = (codes * scales).view(len(codes), *geometry.taps, -1).movedim(-1, 1)
    expected = F.conv3d(padded, weight, bias, geometry.stride, 0, geometry.dilation).movedim(1, -1)
    expected += 0 if residual is None else residual
    assert relative_error(reference_convolution(operands), expected) < (1e-3 if norm else 1e-6)


@pytest.mark.parametrize("kernel", CPU_KERNELS, ids=lambda kernel: kernel.name)
@settings(max_examples=25)
@given(layers())
def test_a_cpu_kernel_gives_the_reference_at_any_stride_padding_and_size(kernel, layer):
    assert_gives_the_reference(kernel, operands_for(*layer))


@pytest.mark.parametrize("kernel", [*CPU_KERNELS, EMULATED], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_on_a_cpu(kernel, name):
    assert_gives_the_reference(kernel, operands_for(*LAYERS[name]))


@pytest.mark.parametrize("kernel", CPU_KERNELS, ids=lambda kernel: kernel.name)
def test_nan_reaches_only_the_outputs_that_read_it_and_threads_change_no_bit(kernel):
    operands = operands_for(PICTURE, (1, 1, 40, 60, 16), 8)
    assert_gives_the_reference(kernel, operands)
    operands.x[0, 0, 16, 36, 3] = torch.inf
    results, threads = [], torch.get_num_threads()
    for count in (3, 1, threads):
        torch.set_num_threads(count)
        results.append(kernel.convolve(operands))
    assert results[0].isnan().sum() == results[0][0, 0, 15:18, 35:38].isnan().sum() == 9 * 8
    assert torch.equal(results[0].nan_to_num(), results[1].nan_to_num())


def assert_quantizes_as_the_scheme(quantize_pixels, channels, device):
    operands = operands_for(PICTURE, (2, 1, 3, 7, channels), 1, dtype=BF16, device=device)
    operands.x[0, 0, 0, 0] = 0
    codes, scales = quantize_pixels(operands)
    expected = spec_for("int8").activations.quantize(operands.x.flatten(0, 3))
    assert torch.equal(codes.flatten(0, 3), expected.codes)
    assert torch.equal(scales.view(-1, 1), expected.scales)


@pytest.mark.parametrize("channels", [3, 20, 96, 512])
def test_the_cpus_codes_are_the_schemes(channels):
    assert_quantizes_as_the_scheme(cpu.quantize_pixels, channels, "cpu")


@on_any_gpu("channels", [(3,), (96,), (128,), (384,), (512,)], slow=[(89, 128)])
def test_a_cards_codes_are_the_schemes(gpu, channels):
    from dqc.kernels.gpu.convolution import quantize_pixels

    assert_quantizes_as_the_scheme(quantize_pixels, channels, gpu)


@on_any_gpu(
    "name tiling",
    [(name, number) for name in LAYERS for number in range(len(TRITON_TILINGS))],
    slow=[(89, "resnet", 3), (90, "causal", 1), (120, "upsampler", 3)],
)
def test_the_triton_kernel_gives_the_reference(gpu, name, tiling):
    assert_gives_the_reference(TRITON_TILINGS[tiling], operands_for(*LAYERS[name], device=gpu))


@on_any_gpu("dtype", [(BF16,), (FP16,), (FP32,)])
def test_the_triton_kernel_passes_the_check(gpu, dtype):
    problem = ConvolutionProblem(128, 32, 64, (1, 3, 3), (1, 1, 1), (1, 1, 1), 1, dtype, gpu)
    assert Trial(problem).fault(TRITON_TILINGS[-1]) is None


@on_cards("tiling", [(number,) for number in range(len(TRITON_TILINGS))], capabilities=(80, 89, 90, 100, 120))
def test_each_tiling_uses_int8_tensor_cores_and_fits_its_card(capability, tiling):
    from benchmarks.ahead_of_time import CARDS, compiling_for

    with compiling_for(capability) as launches:
        TRITON_TILINGS[tiling].convolve(operands_for(PICTURE, (1, 1, 16, 16, 256), 256, 32, BF16))
    assert re.search(r"mma.*(s32\.s8\.s8|kind::i8)", launches[-1].ptx)
    assert "cp.async" in launches[-1].ptx
    assert launches[-1].shared_bytes <= CARDS[capability].shared_bytes
    assert [launch.spilled_bytes for launch in launches] == [0, 0]
    assert launches[-1].instructions["PRMT"] < 100
