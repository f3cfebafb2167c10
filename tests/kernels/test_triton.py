"""The matmul kernels against their twins: on a GPU if there is one, else as PTX for each kind of card."""

import pytest
import torch

from dqc.backends import BACKENDS, Problem
from dqc.backends.check import Trial
from dqc.quant_methods import spec_for
from tests.support import models
from tests.support.models import relative_error
from tests.support.ptx import executing_ptx
from tests.support.ptx.cards import on_any_gpu, on_cards
from tests.support.ptx.launchers import NoSuchTiling, pinned_tiling

pytest.importorskip("triton")
from dqc.kernels.gpu import quantize, scaled_matmul, unpacking_matmul

BF16, FP16 = torch.bfloat16, torch.float16
SPECS = models.SPECS | {"w4a8": spec_for("w4a8"), "w3-weight-only": spec_for("w3a8", "none")}
PLAIN = [
    ("triton_int8", "int8"),
    *(("triton_fp8", name) for name in ("fp8", "fp8-tensor")),
    ("triton_block_fp8", "fp8-block"),
    *(("triton_mx", name) for name in ("mxfp8", "mxfp4", "mxfp4-floor-mxfp8")),
    *(("triton_unpacking", name) for name in models.SPECS),
]
PERSISTENT = [
    ("overlapped_int8", "int8"),
    ("persistent_int8", "int8"),
    *(("persistent_fp8", name) for name in ("fp8", "fp8-tensor")),
]
# Rows, channels and depth. Programs take several tiles, and the depth has more steps than any pipeline has stages.
LARGE, FEW_ROWS = (530, 272, 672), (3, 80, 672)
# With the most tilings that any card has room for.
TILED = [
    ("triton_int8", "int8", LARGE, 4),
    ("triton_fp8", "fp8", LARGE, 2),
    ("triton_block_fp8", "fp8-block", LARGE, 2),
    ("persistent_int8", "int8", LARGE, 4),
    ("persistent_fp8", "fp8", LARGE, 4),
    ("overlapped_int8", "int8", LARGE, 3),
    *(("triton_mx", name, LARGE, 2) for name in ("mxfp8", "mxfp4", "mxfp4-floor-mxfp8")),
    *(
        ("triton_unpacking", name, shape, 2)
        for name in ("int8-weight-only", "fp8", "nvfp4")
        for shape in (LARGE, FEW_ROWS)
    ),
    ("trellis_triton_int8", "w4a8", FEW_ROWS, 2),
    ("trellis_triton_unpacking", "w3-weight-only", FEW_ROWS, 2),
]


def backend_for(name, spec, dtype, device):
    if refusal := BACKENDS[name].refusal(Problem(spec, 64, 64, dtype, device)):
        pytest.skip(f"{name} {refusal}")
    return BACKENDS[name]


def assert_gives_the_reference(backend, name, dtype, shape, device):
    (rows, channels, columns), spec = shape, SPECS[name]
    chosen = backend_for(backend, spec, dtype, device)
    x = (torch.randn(columns, rows) * torch.randn(rows).exp()).T.to(device, dtype)
    weight = spec.weights.quantize((torch.randn(channels, columns) * torch.randn(channels, 1).exp()).to(device))
    bias = torch.randn(channels).to(device, dtype) if rows > 1 else None
    operands = x, spec.activations, weight, bias
    error = relative_error(chosen.linear(*operands), BACKENDS["reference"].linear(*operands))
    assert error < 2 * torch.finfo(dtype).eps


@on_any_gpu(
    "backend name dtype shape",
    [
        *(
            (*case, *form)
            for case in PLAIN
            for form in [(BF16, (135, 140, 258)), (FP16, (3, 70, 131)), (FP16, (1, 1, 1))]
        ),
        *((*case, *form) for case in PERSISTENT for form in [(BF16, (135, 272, 272)), (FP16, (1, 16, 16))]),
    ],
    quick=[
        (89, "triton_int8", "int8", BF16),
        (89, "triton_unpacking", "nvfp4", FP16, (3, 70, 131)),
        (90, "triton_fp8", "fp8-tensor", BF16),
        (90, "triton_block_fp8", "fp8-block", BF16),
        (90, "persistent_fp8", "fp8", FP16),
    ],
    slow=[
        (89, "triton_fp8", "fp8"),
        *((90, "triton_unpacking", name, FP16, (3, 70, 131)) for name in models.SPECS),
        (90, "persistent_fp8", "fp8-tensor"),
        (100, "triton_mx", "mxfp4-floor-mxfp8", BF16),
        (120, "triton_mx", "mxfp4", BF16),
    ],
)
def test_matmuls_give_the_reference_at_ragged_sizes(gpu, backend, name, dtype, shape):
    assert_gives_the_reference(backend, name, dtype, shape, gpu)


@on_any_gpu(
    "backend name shape tiling",
    [(*case, tiling) for *case, count in TILED for tiling in range(count)],
    quick=[(90, "persistent_int8", "int8", LARGE, 0), (120, "triton_fp8", "fp8", LARGE, 0)],
    slow=[
        (89, "triton_int8", "int8", LARGE, 1),
        (89, "triton_unpacking", "fp8", LARGE, 0),
        (90, "triton_fp8", "fp8", LARGE, 1),
        (90, "persistent_fp8", "fp8", LARGE, 3),
        (90, "overlapped_int8", "int8", LARGE, 2),
        (120, "triton_block_fp8", "fp8-block", LARGE, 0),
    ],
)
def test_every_tiling_gives_the_reference(gpu, backend, name, shape, tiling):
    try:
        with pinned_tiling(tiling):
            assert_gives_the_reference(backend, name, BF16, shape, gpu)
    except NoSuchTiling:
        pytest.skip("the card's shared memory is too small")


@on_any_gpu(
    "backend name",
    [case for case in PLAIN + PERSISTENT if "tensor" not in case[1]],
    quick=[(89, "triton_fp8")],
    slow=[(90, "persistent_fp8"), (89, "triton_int8"), (89, "triton_unpacking", "nvfp4")],
)
def test_matmuls_pass_the_check_that_admits_them(gpu, backend, name):
    """With many rows, since a rare wrong code shows only among them."""
    chosen = backend_for(backend, SPECS[name], BF16, gpu)
    assert Trial.of(Problem(SPECS[name], 128, 256, BF16, gpu), rows=256).fault(chosen) is None


@on_any_gpu("backend name", [("triton_fp8", "fp8")], slow=[(89,)])
def test_a_layer_hides_no_nan_or_inf_and_keeps_it_to_its_row(gpu, backend, name):
    spec, x = SPECS[name], torch.randn(3, 256, device=gpu).to(BF16)
    x[0, 5], x[1, 200] = torch.nan, torch.inf
    weight = spec.weights.quantize(torch.randn(128, 256, device=gpu))
    out = backend_for(backend, spec, BF16, gpu).linear(x, spec.activations, weight, None)
    assert not out[:2].isfinite().any()
    assert out[2].isfinite().all()


@on_any_gpu(quick=[(90,)])
def test_tiles_cover_each_output_once_over_several_bands_of_rows(gpu):
    tiling = scaled_matmul.TILINGS[0]
    sizes = 9 * tiling.rows + 1, tiling.channels + 1
    left, right = (torch.randint(-127, 128, (count, 16), dtype=torch.int8) for count in sizes)
    scale = torch.ones(1, 1, device=gpu)
    result = scaled_matmul.triton_scaled_matmul(left.to(gpu), scale, right.to(gpu), scale, None, torch.float32)
    assert torch.equal(result.cpu(), left.float() @ right.float().T)


@on_cards("channels depth", [(13824, 128), (64, 13824)], slow=[(90,)])
def test_the_last_tile_of_a_tensor_with_more_than_2_to_the_31_values(capability, channels, depth):
    """Memory that is never touched costs nothing."""
    x, weight = (torch.empty(rows, depth, dtype=torch.int8) for rows in (160_001, channels))
    x[-1], weight[-1] = 1, 1
    scale = torch.ones(1, 1)
    with executing_ptx(capability, last_blocks=1):
        assert scaled_matmul.triton_scaled_matmul(x, scale, weight, scale, None, BF16)[-1, -1] == depth


@pytest.mark.parametrize(("backend", "name"), [("triton_fp8", "fp8"), ("triton_block_fp8", "fp8-block")])
def test_sm120_multiplies_fp8_with_the_instruction_that_has_its_full_rate(backend, name):
    with executing_ptx(120) as launches:
        assert_gives_the_reference(backend, name, BF16, (20, 144, 672), torch.device("cpu"))
    products = [line for line in launches[-1].ptx.splitlines() if "mma.sync" in line]
    assert products
    assert all("block_scale" in line for line in products)


@on_any_gpu(
    "backend name",
    [("triton_fp8", "fp8"), ("triton_mx", "mxfp4"), ("triton_unpacking", "fp8")],
    quick=[(90, "triton_fp8")],
    slow=[(100, "triton_mx"), (90, "triton_unpacking")],
)
def test_the_compiler_sees_the_quantization_and_one_operator_for_the_matmul(gpu, backend, name):
    spec, graphs = SPECS[name], []
    chosen = backend_for(backend, spec, FP16, gpu)
    x, weight = torch.randn(20, 64, device=gpu).half(), spec.weights.quantize(torch.randn(32, 64, device=gpu))

    def layer(x):
        return chosen.linear(x, spec.activations, weight, None)

    torch._dynamo.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert torch.equal(compiled(x), layer(x))
    assert "amax" in graphs[0].code
    assert graphs[0].code.count("torch.ops.dqc.") == 1


@on_any_gpu(slow=[(100,)])
def test_the_operators_describe_their_results_truly(gpu, capability):
    x = torch.randn(5, 70, device=gpu).half()
    codes, scales = torch.ops.dqc.triton_quantize(x, "e2m1", "e8m0_up", 32, 0)
    calls = {
        quantize.triton_quantize: (x, "int8", "fp32", 0, 256),
        quantize.triton_rotate: (x[:, :64], 256),
        quantize.triton_fake_quantize: (x.T, "e4m3", "e8m0_up", 32, 0),
        unpacking_matmul.triton_unpacking_matmul: (x, codes, scales, None, 1, 32),
    }
    if capability >= 100:
        calls[scaled_matmul.triton_mx_matmul] = (codes, scales, codes, scales, None, FP16)
    for launcher, arguments in calls.items():
        operator = getattr(torch.ops.dqc, launcher.__name__)
        assert set(torch.library.opcheck(operator, arguments, test_utils="test_faketensor").values()) == {"SUCCESS"}
