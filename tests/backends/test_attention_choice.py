"""The race among attention kernels, with made-up kernels and times."""

import pytest
import torch
from torch.nn import functional as F

import dqc
from dqc.backends import attention
from dqc.backends.attention.problem import AttentionKernel, AttentionProblem, Masking, Operands, exact_attention, fault
from dqc.kernels.attention import reference_attention
from tests.support.simulated_card import simulated_card

CARD = torch.device("cuda", 0)


class Planted(AttentionKernel):
    """It takes `seconds(queries)`, and notes each call in `calls`."""

    def __init__(self, name, seconds, calls, is_exact=False, change=lambda operands: operands):
        self.name, self.seconds, self.calls, self.is_exact, self.change = name, seconds, calls, is_exact, change

    def refusal(self, problem):
        return None

    def attend(self, operands, mode="int8"):
        self.calls.append((self, operands))
        operands = self.change(operands)
        return exact_attention(operands) if self.is_exact else reference_attention(*operands, mode)


class Card:
    """The host's kernel takes one second."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.calls = monkeypatch, []
        host = Planted("the host's", lambda queries: 1.0, self.calls, is_exact=True)
        monkeypatch.setitem(attention.HOSTS, "host", attention.HostKernel(host.name, host.attend))
        monkeypatch.setattr("dqc.backends.timing.seconds", self._seconds)

    def start(self, **kernels):
        """A new process, with these peers: name -> the arguments of `Planted`."""
        peers = [Planted(name, calls=self.calls, **settings) for name, settings in kernels.items()]
        self.monkeypatch.setattr(attention.kernels, "PEERS", peers)
        attention.forget_choices()

    def winner(self, tokens, mask=None):
        query, key, value = torch.randn(3, 1, 1, tokens, 32, dtype=torch.float16, device=CARD)
        attention.quantized_attention(query, key, value, mask, False, 0.2, "int8", "host")
        return self.calls[-1][0].name

    def _seconds(self, run, device):
        run()
        kernel, operands = self.calls[-1]
        self.timed = operands
        return kernel.seconds(operands.query.shape[2])


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    with simulated_card(), pytest.MonkeyPatch.context() as on_card:
        yield Card(on_card)


def taking(seconds, **settings):
    return {"seconds": lambda queries: seconds, **settings}


def test_the_race_is_at_the_real_length_with_the_real_mask_and_its_winner_is_named(card, caplog):
    card.start(peer={"seconds": lambda queries: 100 / queries})
    mask = (torch.arange(519, device=CARD) < 500).view(1, 1, 1, 519)
    assert card.winner(519, mask) == "peer"
    assert card.timed.key.shape[2] == 519
    assert torch.equal(card.timed.mask, mask)
    assert caplog.text == ""
    assert card.winner(20) == "the host's"
    assert "runs as the host's on cuda:0, because that is faster for 20 queries and 20 keys" in caplog.text
    assert attention.kernel_label("int8", torch.float16, CARD) == "peer (native), the host's"


def test_quantizing_must_clearly_beat_the_fastest_exact_kernel(card):
    card.start(exact=taking(0.5, is_exact=True), quantized=taking(0.49))
    assert card.winner(40) == "exact"
    card.start(exact=taking(0.5, is_exact=True), faster=taking(0.4))
    assert card.winner(40) == "faster"


def test_a_wrong_peer_loses_with_a_warning_and_a_later_start_remembers_the_race(card, caplog):
    wrong = taking(0.1, change=lambda operands: operands._replace(scale=1.2 * operands.scale))
    card.start(wrong=wrong, sound=taking(0.5))
    assert card.winner(40) == "sound"
    assert "wrong failed its check" in caplog.text
    card.start(wrong=wrong, sound=taking(9.0))
    card.calls.clear()
    assert card.winner(41) == "sound"
    assert len(card.calls) == 1


def test_running_out_of_memory_in_the_check_is_not_remembered(card, caplog):
    def overflow(operands):
        raise torch.OutOfMemoryError("CUDA out of memory")

    card.start(peer=taking(0.5, change=overflow))
    assert card.winner(40) == "the host's"
    assert "no room" in caplog.text
    card.start(peer=taking(0.5))
    assert card.winner(40) == "peer"


def test_a_warm_server_that_forbids_stalls_takes_the_nearest_races_winner(card):
    card.start(peer={"seconds": lambda queries: 100 / queries})
    assert (card.winner(20), card.winner(300)) == ("the host's", "peer")
    card.calls.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert (card.winner(10), card.winner(600)) == ("the host's", "peer")
    assert len(card.calls) == 2


def test_a_win_on_whole_tiles_does_not_stand_for_other_lengths(card):
    def pad_keys(operands):
        key, value = (F.pad(part, (0, 0, 0, -part.shape[2] % 64)) for part in operands[1:3])
        return operands._replace(key=key, value=value)

    card.start(peer=taking(0.1, change=pad_keys))
    assert card.winner(128) == "peer"
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert card.winner(130) == "the host's"
    assert card.winner(191) == "the host's"


def test_a_variable_narrows_the_race(card, monkeypatch):
    card.start(first=taking(0.1), second=taking(0.5))
    monkeypatch.setenv("DQC_ATTENTION", "Second")
    assert card.winner(40) == "second"
    monkeypatch.setenv("DQC_ATTENTION", "secnod")
    with pytest.raises(dqc.DqcError, match="'second'"):
        card.winner(400)


SPOILERS = {
    "off by": [
        lambda operands: operands._replace(mask=None),
        lambda operands: operands._replace(scale=1.1 * operands.scale),
        lambda operands: operands._replace(value=operands.value.clamp(-448, 448)),
        lambda operands: Operands(operands.query, *(part[:, :, :-32] for part in operands[1:3]), None, *operands[4:]),
    ],
    "changes its inputs": [lambda operands: operands._replace(key=operands.key.sub_(operands.key.mean(2, True)))],
}


@pytest.mark.parametrize("mode", ["int8", "fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_check_passes_a_peer_as_good_as_the_reference_and_fails_wrong_ones(mode, dtype):
    problem = AttentionProblem(mode, dtype, torch.device("cpu"), 64, 64, Masking(torch.bool, has_rows=False))
    assert fault(problem, Planted("sound", None, [])) is None
    assert fault(problem, Planted("exact", None, [], is_exact=True)) is None
    assert "off by" in fault(problem, Planted("not exact", None, [], True, SPOILERS["off by"][1]))
    for message, changes in SPOILERS.items():
        for change in changes:
            assert message in fault(problem, Planted("wrong", None, [], change=change))
