"""The trellis kernels against their twins: on a GPU if there is one, else as PTX for each kind of card."""

import pytest
import torch

from dqc.backends import BACKENDS
from dqc.quant_methods import spec_for
from dqc.quant_methods.trellis import search_in_torch
from dqc.quant_methods.trellis_code import TRELLIS_CODES, TrellisCode, decode_in_torch
from tests.support.models import relative_error
from tests.support.ptx.cards import on_any_gpu, on_cards

pytest.importorskip("triton")
from benchmarks import trellis_kernels
from dqc.kernels.gpu import trellis

CPU = torch.device("cpu")
WIDTHS = (3, 4, 5, 6)


@on_any_gpu(
    "columns bits",
    [(columns, bits) for columns in (32, 352, 1024, 77) for bits in WIDTHS],
    quick=[(89, 352, 3), (90, 77, 4)],
    slow=[(90, 352), (89, 32, 4), (89, 1024, 5)],
)
def test_decoding_gives_the_twins_values(gpu, columns, bits):
    codes = torch.randint(0, 256, (7, -(-columns * bits // 8)), dtype=torch.uint8)
    operands = codes, torch.randn(7, 1), TrellisCode(bits).levels(CPU)
    out = torch.full((8, columns), 99, dtype=torch.int8, device=gpu)
    trellis.decode_into(out[:7], *(tensor.to(gpu) for tensor in operands), bits)
    assert torch.equal(out[:7].cpu(), decode_in_torch(*operands, bits, columns))
    assert (out[7] == 99).all()


@on_any_gpu(
    "bits is_ring",
    [(bits, is_ring) for bits in WIDTHS for is_ring in (False, True)],
    quick=[(90, 4, True)],
    slow=[(89, 3, False), (89, 5, True), (90, 6, False)],
)
def test_the_search_gives_the_twins_windows(gpu, bits, is_ring, monkeypatch):
    monkeypatch.setattr(trellis, "BATCH", 4)
    code, sizes = TrellisCode(bits), torch.tensor([[0], [30], [550], [5000], [550]])
    targets = (sizes * torch.randn(5, 14)).clamp(-2032, 2032).short()
    operands = targets, torch.randint(code.states, (5,), dtype=torch.int16) if is_ring else None, code.levels(CPU)
    ours = trellis.search(*(None if tensor is None else tensor.to(gpu) for tensor in operands), bits)
    assert torch.equal(ours.cpu(), search_in_torch(*operands, bits))


@on_any_gpu(
    "backend bits rows",
    [
        (backend, *case)
        for backend in ("triton_int8", "triton_unpacking")
        for case in [(3, 1), (4, 16), (5, 3), (6, 2), (4, 17)]
    ],
    quick=[(89, "triton_int8", 4, 16)],
    slow=[(90, "triton_unpacking", 3), (90, "triton_int8", 5), (90, "triton_int8", 4, 17)],
)
def test_few_rows_are_multiplied_while_decoding(gpu, backend, bits, rows, monkeypatch):
    activations = "none" if backend == "triton_unpacking" else None
    spec, weight = spec_for(f"w{bits}a8", activations), torch.randn(21, 352, device=gpu)
    weight[3] = 1
    x, bias = torch.randn(rows, 352, device=gpu).half(), torch.randn(21, device=gpu).half()
    operands = x, spec.activations, spec.weights.quantize(weight), bias
    if rows <= 16:
        monkeypatch.delattr("dqc.backends.trellis.decode_for_one_matmul")
    assert (
        relative_error(BACKENDS[f"trellis_{backend}"].linear(*operands), BACKENDS["reference"].linear(*operands)) < 1e-3
    )


@on_cards(slow=[(90,)], capabilities=trellis_kernels.RATES)
def test_no_kernel_spills_and_decoding_is_bound_by_memory_on_all_but_a_b200(capability):
    records = [record for code in TRELLIS_CODES.values() for record in trellis_kernels.records(capability, code)]
    assert {record["kernel"] for record in records} == {"_decode", "_search", "_trellis_matmul"}
    assert [record for record in records if record["spilled_bytes"]] == []
    decodes = [record for record in records if record["kernel"] == "_decode"]
    assert len(decodes) == len(WIDTHS)
    if capability != 100:
        assert [record for record in decodes if record["instructions"] > 0.8 * record["time_for"]] == []
