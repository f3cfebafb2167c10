"""The race among sparse attention's kernels."""

import pytest
import torch

from dqc.backends import attention
from dqc.backends.attention import sparse, sparse_kernels
from dqc.backends.attention.problem import SPARSE, AttentionProblem, Operands, exact_attention, fault, reference_result
from dqc.kernels.sparse.attention import Sparsity
from dqc.kernels.sparse.reference import reference_blocks
from tests.support.simulated_card import simulated_card

CPU = torch.device("cpu")


class Planted(sparse_kernels.Flex):
    def __init__(self, name, change=lambda blocks: blocks):
        super().__init__("cpu")
        self.name, self.change = name, change

    def _attend_blocks(self, blocks):
        return reference_blocks(self.change(blocks))


SPOILERS = {
    "no bias": lambda blocks: blocks._replace(bias=blocks.bias.clamp_max(0)),
    "no padding": lambda blocks: blocks._replace(bias=blocks.bias.nan_to_num(neginf=0)),
    "one list": lambda blocks: blocks._replace(chosen=blocks.chosen[:1].expand_as(blocks.chosen)),
    "scale": lambda blocks: blocks._replace(scale=1.1 * blocks.scale),
}


@pytest.fixture(autouse=True)
def _new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    monkeypatch.setattr(sparse, "LEAST_TOKENS", 300)
    monkeypatch.setattr(attention, "_winners", type(attention._winners)(dict))


def race(monkeypatch, *kernels, seconds):
    """`seconds` are those of the kernels that pass the check, and last of exact attention."""
    times = iter(seconds)
    monkeypatch.setattr(sparse_kernels, "KERNELS", kernels)
    monkeypatch.setattr("dqc.backends.timing.seconds", lambda run, device: next(times))


def result(tokens=320, heads=2, text=0):
    """Which of its two references a call's result equals."""
    operands = Operands(*torch.randn(3, 1, heads, tokens, 16), None, False, 0.25)
    sparsity = Sparsity(0.25, torch.arange(tokens)[None] >= text)
    actual = sparse.sparse_attention(*operands, *sparsity)
    references = {"exact": exact_attention(operands), "sparse": reference_result(operands, sparsity)}
    return next(name for name, expected in references.items() if torch.allclose(actual, expected, atol=1e-5))


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_the_check_fails_a_wrong_kernel(spoiler):
    problem = AttentionProblem(SPARSE, torch.bfloat16, CPU, 32, 32)
    assert "off by" in fault(problem, Planted("wrong", SPOILERS[spoiler]))


def test_a_wrong_kernel_loses_and_a_sound_one_runs(monkeypatch, caplog):
    race(monkeypatch, Planted("wrong", SPOILERS["scale"]), Planted("sound"), seconds=[0.5, 1])
    assert result() == "sparse"
    assert "wrong failed its check" in caplog.text


def test_where_exact_attention_is_faster_it_runs_and_dqc_says_so(monkeypatch, caplog):
    race(monkeypatch, Planted("sound"), seconds=[0.5, 1, 0.98, 1])
    assert (result(1000), caplog.text) == ("sparse", "")
    assert result(1000, text=600) == "exact"
    assert "sparse_attention runs as exact attention on cpu, because that is faster for 1000 queries" in caplog.text


def test_a_server_that_forbids_stalls_starts_no_race(monkeypatch, caplog):
    race(monkeypatch, Planted("sound"), seconds=[0.5, 1])
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert result() == "exact"
    assert "Add a request of this kind and size to the warm-up" in caplog.text
    assert result() == "sparse"
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert result(700) == "sparse"


def test_on_a_card_it_races_against_quantized_attention_which_has_a_race_of_its_own(monkeypatch):
    kernel = Planted("sound")
    monkeypatch.setattr(kernel, "refusal", lambda problem: None)
    query, key, value = torch.randn(3, 1, 2, 330, 16, dtype=torch.float16)
    sparsity = Sparsity(0.25, torch.arange(330)[None] >= 5)
    with simulated_card(), pytest.MonkeyPatch.context() as patches:
        race(patches, kernel, seconds=[1, 0.5, 1])
        on_card = [tensor.to("cuda") for tensor in (query, key, value)]
        actual = sparse.sparse_attention(*on_card, None, False, 0.25, *sparsity, "int8").cpu()
        assert sorted(problem.mode for problem, _ in attention._winners) == ["int8", SPARSE]
    assert torch.equal(actual, reference_result(Operands(query, key, value, None, False, 0.25), sparsity))


@pytest.mark.slow
def test_flex_attention_gives_the_reference_at_every_size_from_one_compile(monkeypatch, caplog):
    race(monkeypatch, sparse_kernels.Flex("cpu"), seconds=[0.5, 1])
    assert result() == "sparse"
    assert "failed its check" not in caplog.text
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert [result(4300, heads=3, text=77), result(256 + 64, heads=5)] == ["sparse"] * 2
        with torch.inference_mode():
            assert result(640, text=128) == "sparse"
