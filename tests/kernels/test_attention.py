"""The attention kernel as each card's PTX, and what ptxas makes of it."""

import re

import pytest
import torch

from dqc.backends.attention import kernels
from dqc.backends.attention.problem import AttentionProblem, Masking, fault, usual_operands
from dqc.kernels.attention import reference_attention
from tests.support.attention import hard_operands
from tests.support.models import relative_error
from tests.support.ptx import executing_ptx
from tests.support.ptx.cards import on_any_gpu, on_cards

kernel = pytest.importorskip("dqc.kernels.gpu.attention")
from benchmarks.ahead_of_time import CARDS, compiling_for  # noqa: E402

BF16, FP16, CPU = torch.bfloat16, torch.float16, torch.device("cpu")
MODES = ("int8", "fp8")
# In 16 bits, P is rounded beside the highest logit so far, and not the highest of all.
CLOSE = {FP16: 2e-3, BF16: 8e-3}
# Heads of Q and of K, their lengths, the widths of K and of V, and the dtype.
SHAPES = {
    "plain": ((2, 2), (130, 129), (64, 64), BF16),
    "one token": ((4, 2), (1, 1), (8, 8), FP16),
    "causal": ((2, 1), (150, 140), (24, 72), FP16),
    "rows": ((1, 1), (40, 70), (160, 160), BF16),
    "bias": ((2, 2), (5, 200), (128, 16), FP16),
    "keys": ((2, 1), (33, 135), (64, 64), BF16),
}


def both(device, mode, query, key, value, mask=None, is_causal=False, tiling=0):
    tensors = [None if tensor is None else tensor.to(device) for tensor in (query, key, value, mask)]
    operands = *tensors, is_causal, query.shape[3] ** -0.5, mode
    tilings = kernel.tilings_for(max(query.shape[3], value.shape[3]))
    return kernel.triton_attention(*operands, tilings[tiling]), reference_attention(*operands)


@on_any_gpu(
    "mode shape",
    [(mode, shape) for mode in MODES for shape in SHAPES],
    slow=[(89, "fp8", "keys"), (90, "int8", "plain"), (90, "fp8", "causal"), (89, "int8", "bias")],
)
def test_the_kernel_is_the_reference(gpu, mode, shape):
    heads, lengths, widths, dtype = SHAPES[shape]
    query = torch.randn(2, lengths[0], heads[0], widths[0], dtype=dtype).transpose(1, 2)
    key, value = (torch.randn(2, lengths[1], heads[1], width, dtype=dtype).transpose(1, 2) for width in widths)
    rows = torch.rand(2, 1, *lengths) < 0.7
    rows[:, :, 0], rows[..., :64] = False, False
    bias = torch.randn(1, heads[0], *lengths, dtype=dtype).masked_fill(~rows, -torch.inf)
    mask = {"rows": rows, "bias": bias, "keys": rows[:, :, 1:2]}.get(shape)
    actual, expected = both(gpu, mode, query, key, value, mask, shape == "causal")
    assert relative_error(actual, expected) < CLOSE[dtype]
    assert (actual[:, 0] == 0).all() == (shape in ("rows", "bias"))


@on_any_gpu("mode", [(mode,) for mode in MODES], slow=[(89, "fp8")])
def test_hard_operands_stay_finite_nan_is_kept_and_every_tiling_gives_the_same_bits(gpu, mode):
    query, key, value, mask = hard_operands(FP16)
    actual, expected = both(gpu, mode, query, key, value, mask)
    assert relative_error(actual, expected) < 0.02  # K's rotation rounds beside 30,000.
    query[0, 0, 5, 0] = torch.nan
    other = both(gpu, mode, query, key, value, mask, tiling=1)[0]
    assert other.isnan().any(-1).nonzero().tolist() == [[0, 5, 0]]
    assert torch.equal(other[:, 6:], actual[:, 6:])


@on_cards("mode", [(mode,) for mode in MODES], slow=[(89, "fp8")])
def test_the_kernel_passes_its_check_on_the_card(capability, mode):
    problem = AttentionProblem(mode, BF16, CPU, 64, 64, Masking(torch.bool, has_rows=False), is_grouped=True)
    with executing_ptx(capability):
        assert fault(problem, kernels.TRITON_TILINGS[0]) is None


@on_cards(slow=[(89,)], capabilities=(89, 90))
def test_sageattention_1_passes_its_check_only_where_the_keys_fill_its_tiles(capability, monkeypatch):
    """Elsewhere it gives weight to the keys that it pads with."""
    (sage,) = (peer for peer in kernels.PEERS if peer.name == "sageattention")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    problem = AttentionProblem("int8", FP16, CPU, 64, 64, is_grouped=True)
    with executing_ptx(capability):
        assert fault(problem, sage, keys=4608) is None
        assert "off by" in fault(problem, sage, keys=4607)


@on_any_gpu(quick=[(89,)])
def test_fp8_values_under_the_mask_do_not_coarsen_the_others(gpu):
    problem = AttentionProblem("fp8", BF16, CPU, 64, 64, Masking(torch.bool, has_rows=False), is_grouped=True)
    query, key, value, mask, _, _ = usual_operands(problem, 2, 33, 135)
    clean = both(gpu, "fp8", query, key, value, mask)
    dirty = both(gpu, "fp8", query, key, value.masked_fill(~mask.mT, 1e38), mask)
    assert all(map(torch.equal, dirty, clean))


def compiled(capability, problem, keys, tilings=slice(None)):
    with compiling_for(capability) as launches:
        for tiling in kernel.tilings_for(problem.width)[tilings]:
            kernel.triton_attention(*usual_operands(problem, 2, 256, keys), problem.mode, tiling)
    return launches


# Between them: both modes on every card that takes them, and every class of width, mask and tiling.
PROBLEMS = {
    (80, "int8"): (FP16, 64, Masking(FP16, has_rows=True), False),
    (89, "int8"): (BF16, 128, Masking(torch.bool, has_rows=False), False),
    (89, "fp8"): (BF16, 160, None, True),
    (90, "int8"): (BF16, 128, None, False),
    (90, "fp8"): (BF16, 128, None, False),
    (100, "int8"): (BF16, 64, None, False),
    (100, "fp8"): (BF16, 128, None, False),
    (120, "int8"): (BF16, 256, None, False),
    (120, "fp8"): (BF16, 128, None, False),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("capability", "mode"), PROBLEMS)
def test_it_compiles_onto_the_cards_tensor_cores_and_fits_there(capability, mode):
    dtype, width, masking, is_causal = PROBLEMS[capability, mode]
    for launch in compiled(capability, AttentionProblem(mode, dtype, CPU, width, width, masking, is_causal), 519):
        assert launch.shared_bytes <= CARDS[capability].shared_bytes
        assert launch.spilled_bytes == 0
        if launch.name == "_attention":
            products = " ".join(re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*", launch.ptx))
            assert re.search(r"s8\.s8|kind::i8", products)
            assert re.search(r"e4m3|kind::f8" if mode == "fp8" else r"f32\.b?f16|kind::f16", products)


@on_cards("has_rows", [(False,), (True,)], slow=[(89, False)], capabilities=(89, 90))
def test_a_mask_costs_no_more_instructions_at_an_odd_length(capability, has_rows):
    problem = AttentionProblem("int8", BF16, CPU, 128, 128, Masking(torch.bool, has_rows))
    even, odd = (compiled(capability, problem, keys, slice(1))[-1] for keys in (512, 519))
    assert odd.spilled_bytes == 0
    assert odd.instructions.total() <= 1.05 * even.instructions.total()


@on_cards("mode", [(mode,) for mode in MODES], slow=[(89, "int8")], capabilities=(89, 120))
def test_an_fp32_mask_fits_a_geforces_shared_memory(capability, mode):
    operands = usual_operands(AttentionProblem(mode, BF16, CPU, 128, 128, Masking(torch.float32, True)), 1, 16, 70)
    with executing_ptx(capability) as launches:
        kernel.triton_attention(*operands, mode, kernel.tilings_for(128)[0])
    assert launches[-1].shared_bytes <= CARDS[capability].shared_bytes
