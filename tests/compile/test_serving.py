import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import dqc
from dqc.errors import RunError
from tests.support.forks import forked_python
from tests.support.models import QUICK, flux, paint, run_flux, toy

RESOLUTIONS = [(96, 96), (32, 32), (64, 128), (128, 64), (40, 72), (72, 40), (24, 104), (160, 160), (56, 48), (16, 16)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "backend"), [("int8", "inductor"), pytest.param("nvfp4", "eager", marks=pytest.mark.sweep)]
)
def test_after_a_warm_up_no_resolution_prompt_length_or_batch_recompiles(method, backend):
    pipe = toy(method, dtype="float32")
    del pipe.transformer.single_transformer_blocks[:]
    stats = dqc.compile_blocks(pipe, backend=backend)
    dqc.warm_up(pipe, [{"height": 64, "width": 64}], max_sequence_length=64)
    stats.forbid_recompiles = True
    for number, (height, width) in enumerate(RESOLUTIONS):
        length, batch = (16, 7, 32, 77, 512)[number % 5], number % 4 + 1
        pictures = paint(pipe, ["a"] * batch, 1, height=height, width=width, max_sequence_length=length)
        assert pictures.shape == (batch, 3, height, width)
    assert stats.graphs == 2


def test_a_late_recompile_can_be_an_error_that_the_server_survives():
    model = flux(dual=0)
    stats = dqc.compile_blocks(model, backend="eager", fallback=True)
    expected, stats.forbid_recompiles = run_flux(model), True
    with pytest.raises(RunError, match="Add this kind of request to the warm-up"):
        run_flux(model, batch=2)
    assert torch.equal(run_flux(model), expected)
    assert (stats.graphs, stats.fallbacks) == (1, {})


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x) + x


@pytest.mark.oldest
def test_threads_that_mix_batch_sizes_always_find_their_graph_and_leak_no_setting():
    # Blocks that do next to nothing, so that the threads are forever looking up graphs at the same moment.
    model, limit = nn.Sequential(*(Tiny() for _ in range(10))), torch._dynamo.config.recompile_limit
    stats = dqc.compile_blocks(model, backend="eager")

    @torch.no_grad()
    def request(batch):
        return model(torch.zeros(batch, 4)).sum().item()

    expected = [request(1), request(3)]
    stats.forbid_recompiles = True
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(request, [1, 3] * 400)) == expected * 400
    assert (stats.graphs, torch._dynamo.config.recompile_limit) == (2, limit)


def test_with_fallback_a_block_that_fails_to_compile_runs_eagerly_and_says_so(caplog):
    model = flux()
    expected = run_flux(model)
    stats = dqc.compile_blocks(model, backend=lambda graph, inputs: 1 / 0, fallback=True)
    assert torch.equal(run_flux(model), expected)
    assert set(stats.fallbacks) == {"FluxTransformerBlock", "FluxSingleTransformerBlock"}
    assert caplog.text.count("runs eagerly") == 2


@pytest.mark.parametrize("fallback", [False, True])
def test_reaching_the_limit_of_graphs_is_never_silent(fallback, monkeypatch, caplog):
    monkeypatch.setattr("dqc.compile.compiler.RECOMPILE_LIMIT", 2)
    model = nn.Sequential(Tiny(), Tiny())
    stats = dqc.compile_blocks(model, backend="eager", fallback=fallback)
    for shape in ((4,), (2, 4)):
        model(torch.zeros(shape))
    with nullcontext() if fallback else pytest.raises(RunError, match=r"limit of 2 graphs.*TORCH_LOGS"):
        model(torch.zeros(2, 2, 4))
    assert ("Tiny" in stats.fallbacks, "runs eagerly: it has reached the limit" in caplog.text) == (fallback, fallback)


@pytest.mark.slow
def test_a_report_shows_the_fallback(without_lpips, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *arguments, **options: 1 / 0)
    pipe = toy()
    del pipe.transformer.transformer_blocks[:]
    report = dqc.compare(pipe, "int8", ["a"], compile=True, compile_fallback=True, probes=0, cache=False, **QUICK)
    assert sum("did not compile, and ran eagerly" in note for note in report.notes) == 2


def test_cuda_graphs_are_refused_off_a_gpu():
    with pytest.raises(dqc.DqcError, match="stay on a GPU"):
        dqc.compile_blocks(flux(), cuda_graphs=True)


REPLICA = """
import json, sys, torch, dqc
from torch import nn
from torch._dynamo.utils import counters

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        return self.layer(x).relu() + x

torch.manual_seed(0)
torch.set_grad_enabled(False)
model = nn.Sequential(Block(), Block())
dqc.quantize(model, "int8")
stats = dqc.compile_blocks(model, cache=sys.argv[1])
total = sum(model(torch.randn(rows, 32)).sum().item() for rows in (9, 1))  # A graph each.
print(json.dumps({"sum": total, "restored": stats.from_cache, "misses": counters["inductor"]["fxgraph_cache_miss"]}))
"""


@pytest.mark.slow
def test_four_replicas_share_a_cache_that_starts_a_new_machine_warm_and_survives_damage(tmp_path):
    (tmp_path / "replica.py").write_text(REPLICA)

    def replica(machine):
        result = forked_python(
            tmp_path / "replica.py", tmp_path / "cache", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / machine)
        )
        assert result.returncode == 0, result.stderr[-2000:]
        return json.loads(result.stdout) | {"warned": "is damaged" in result.stderr}

    with ThreadPoolExecutor(4) as pool:
        (total,) = {result["sum"] for result in pool.map(replica, ["first"] * 4)}
    (archive,) = (tmp_path / "cache").iterdir()
    assert replica("second") == {"sum": total, "restored": True, "misses": 0, "warned": False}
    raw = bytearray(archive.read_bytes())
    raw[len(raw) // 2] ^= 1
    archive.write_bytes(raw)
    assert replica("second") == {"sum": total, "restored": False, "misses": 0, "warned": True}
