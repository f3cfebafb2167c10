"""The trellis kernels against their twins: on a GPU if there is one, else in Triton's interpreter."""

import json

import pytest
import torch

from dqc.backends import BACKENDS
from dqc.quant_methods import spec_for
from dqc.quant_methods.trellis_code import TrellisCode, decode_in_torch
from dqc.quant_methods.viterbi import search_in_torch
from tests.support.cli import python
from tests.support.models import relative_error

pytest.importorskip("triton")
from dqc.kernels.gpu import trellis, trellis_search

CPU, DEVICE = torch.device("cpu"), torch.device("cuda" if torch.cuda.is_available() else "cpu")
every_width = pytest.mark.parametrize("bits", [3, 4, 5, 6])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, inside the interpreter


@every_width
@pytest.mark.parametrize("columns", [32, 352, 1024, 77])
def test_decoding_gives_the_twins_values(bits, columns):
    codes = torch.randint(0, 256, (7, -(-columns * bits // 8)), dtype=torch.uint8)
    operands = codes, torch.randn(7, 1), TrellisCode(bits).levels(CPU)
    out = torch.full((8, columns), 99, dtype=torch.int8, device=DEVICE)
    trellis.decode_into(out[:7], *(tensor.to(DEVICE) for tensor in operands), bits)
    assert torch.equal(out[:7].cpu(), decode_in_torch(*operands, bits, columns))
    assert (out[7] == 99).all()


@every_width
@pytest.mark.parametrize("is_ring", [False, True])
def test_the_search_gives_the_twins_windows(bits, is_ring, monkeypatch):
    monkeypatch.setattr(trellis_search, "BATCH", 4)
    code, sizes = TrellisCode(bits), torch.tensor([[0], [30], [550], [5000], [550]])
    targets = (sizes * torch.randn(5, 14)).clamp(-2032, 2032).short()
    operands = targets, torch.randint(code.states, (5,), dtype=torch.int16) if is_ring else None, code.levels(CPU)
    ours = trellis.search(*(None if tensor is None else tensor.to(DEVICE) for tensor in operands), bits)
    assert torch.equal(ours.cpu(), search_in_torch(*operands, bits))


@pytest.mark.parametrize(("bits", "rows"), [(3, 1), (4, 16), (5, 3), (6, 2), (4, 17)])
@pytest.mark.parametrize(("backend", "activations"), [("triton_int8", None), ("triton_unpacking", "none")])
def test_few_rows_are_multiplied_while_decoding(bits, rows, backend, activations, monkeypatch):
    spec, weight = spec_for(f"w{bits}a8", activations), torch.randn(21, 352, device=DEVICE)
    weight[3] = 1
    x, bias = torch.randn(rows, 352, device=DEVICE).half(), torch.randn(21, device=DEVICE).half()
    operands = x, spec.activations, spec.weights.quantize(weight), bias
    if rows <= 16:
        monkeypatch.delattr("dqc.backends.trellis.decode_for_one_matmul")
    assert (
        relative_error(BACKENDS[f"trellis_{backend}"].linear(*operands), BACKENDS["reference"].linear(*operands)) < 1e-3
    )


@pytest.mark.slow
def test_the_kernels_compile_for_every_card_and_decoding_is_bound_by_memory():
    result = python("-m", "benchmarks.trellis_kernels", "--json", TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr[-3000:]
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert {record["kernel"] for record in records} == {"_decode", "_search", "_trellis_matmul"}
    assert [record for record in records if record["spilled_bytes"]] == []
    decodes = [record for record in records if record["kernel"] == "_decode" and record["card"] != "B200"]
    assert len(decodes) == 16
    assert [record for record in decodes if record["instructions"] > 0.8 * record["time_for"]] == []
