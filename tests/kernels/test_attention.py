"""The Triton kernel in the interpreter, whose BF16 products are wrong, so in FP16; and its choice on a card."""

import json
import re

import pytest
import torch

from dqc.backends import attention as choice
from dqc.backends import attention_check
from dqc.backends.attention_check import AttentionProblem, exact_attention, fault
from dqc.kernels.attention import reference_attention
from tests.support.attention import hard_operands
from tests.support.cli import python
from tests.support.models import relative_error
from tests.support.simulated_card import simulated_card

kernel = pytest.importorskip("dqc.kernels.gpu.attention")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# In 16 bits, P is rounded beside the highest logit so far, and not the highest of all.
CLOSE = 2e-3


def both(mode, query, key, value, mask=None, is_causal=False, tiling=0):
    tensors = [None if tensor is None else tensor.to(DEVICE) for tensor in (query, key, value, mask)]
    operands = *tensors, is_causal, query.shape[3] ** -0.5, mode
    tilings = kernel.tilings_for(max(query.shape[3], value.shape[3]))
    return kernel.triton_attention(*operands, tilings[tiling]), reference_attention(*operands)


@pytest.mark.parametrize("mode", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("heads", "lengths", "widths", "masking"),
    [
        ((2, 2), (130, 129), (64, 64), None),
        ((4, 2), (1, 1), (8, 8), None),
        ((2, 1), (150, 140), (24, 72), "causal"),
        ((1, 1), (40, 70), (160, 160), "rows"),
        ((2, 2), (5, 200), (128, 16), "bias"),
    ],
)
def test_the_kernel_is_the_reference(mode, heads, lengths, widths, masking):
    query = torch.randn(2, lengths[0], heads[0], widths[0]).half().transpose(1, 2)
    key, value = (torch.randn(2, lengths[1], heads[1], width).half().transpose(1, 2) for width in widths)
    rows = torch.rand(2, 1, *lengths) < 0.7
    rows[:, :, 0], rows[..., :64] = False, False
    mask = {"rows": rows, "bias": torch.randn(1, heads[0], *lengths).half().masked_fill(~rows, -torch.inf)}.get(masking)
    actual, expected = both(mode, query, key, value, mask, masking == "causal")
    assert relative_error(actual, expected) < CLOSE
    assert (actual[:, 0] == 0).all() == (mask is not None)


@pytest.mark.parametrize("mode", ["int8", "fp8"])
def test_hard_operands_stay_finite_nan_is_kept_and_every_tiling_gives_the_same_bits(mode):
    query, key, value, mask = hard_operands(torch.float16)
    actual, expected = both(mode, query, key, value, mask)
    assert relative_error(actual, expected) < 0.02  # K's rotation rounds beside 30,000.
    query[0, 0, 5, 0] = torch.nan
    other = both(mode, query, key, value, mask, tiling=1)[0]
    assert other.isnan().any(-1).nonzero().tolist() == [[0, 5, 0]]
    assert torch.equal(other[:, 6:], actual[:, 6:])


@pytest.mark.parametrize("mode", ["int8", "fp8"])
def test_the_device_check_passes_the_kernel_and_fails_a_wrong_one(mode):
    problem = AttentionProblem(mode, torch.float16, DEVICE, 32, 32, (torch.bool, True))
    assert fault(problem, problem.kernels()[0]) is None

    def changed(**changes):
        names = "query", "key", "value", "mask", "is_causal", "scale"
        return lambda *given: reference_attention(**dict(zip(names, given, strict=True)) | changes, mode=mode)

    assert "off by" in fault(problem, changed(mask=None))
    assert "off by" in fault(problem, changed(scale=1.1 * 32**-0.5))
    assert "raised" in fault(problem, changed(value=None))


@pytest.fixture
def on_card(monkeypatch, tmp_path):
    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    monkeypatch.setattr(attention_check, "RACED_HEADS", 1)
    monkeypatch.setattr(attention_check, "fault", lambda *unused: None)

    def attend(tokens, dtype=torch.float16):
        operands = *torch.randn(3, 1, 1, tokens, 32, dtype=dtype, device="cuda"), None, False, 0.2
        return torch.equal(choice.quantized_attention(*operands, "int8"), exact_attention(*operands))

    with simulated_card(triton=True):
        yield attend
    for remembered in (choice._choose, choice._race):
        remembered.cache_clear()
    choice._used.clear()


def test_exact_attention_runs_where_it_is_faster_or_alone_and_that_is_said(on_card, monkeypatch, caplog):
    def seconds(run, operands):
        return 1000 if run is exact_attention else 2000 - 3 * operands[0].shape[2]

    monkeypatch.setattr(attention_check, "seconds", seconds)
    assert (on_card(256), caplog.text) == (False, "")
    assert on_card(20)
    assert "because that is faster for about 128 queries" in caplog.text
    assert on_card(20, torch.float32)
    assert "needs BF16 or FP16" in caplog.text
    label = choice.kernel_label("int8", torch.float16, torch.device("cuda", 0))
    assert label == "exact attention, triton_attention (native)"


@pytest.mark.slow
def test_it_compiles_onto_every_cards_tensor_cores_and_fits_there():
    result = python("-m", "tests.support.attention_ahead_of_time", TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr[-3000:]
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert {record["card"] for record in records} == {80, 89, 90, 100, 120}
    assert [record for record in records if record["spilled"] or record["room"] < 0] == []
    for record in (record for record in records if record["kernel"] == "_attention"):
        matmuls = " ".join(record["matmuls"])
        assert re.search(r"s8\.s8|kind::i8", matmuls), record
        assert re.search(r"e4m3|kind::f8" if record["mode"] == "fp8" else r"f32\.b?f16|kind::f16", matmuls), record
