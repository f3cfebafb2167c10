"""Block offloading keeps what it is told to, and fetches the rest ahead, in an order that no timing can upset."""

import pickle
import random

import pytest
import torch

import dqc
from dqc.generation.copy_lane import CopyLane
from dqc.generation.offload import Offload, offload_pipeline
from dqc.generation.streaming import streamed_among
from dqc.models.inventory import weight_bytes
from tests.support import card_streams
from tests.support.models import flux, paint, run_flux, toy
from tests.support.simulated_card import simulated_card

CUDA = torch.device("cuda", 0)
BLOCKS = 6


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def run(model):
    return run_flux(model, image=4, text=2).cpu()


def offloaded(kept=0):
    """A model of equal blocks, what it gives on the CPU, and a block's bytes."""
    model = flux(0, BLOCKS)
    expected, size = run(model), weight_bytes(model.single_transformer_blocks[0])
    offload = Offload.parse(f"block:{kept * size}B" if kept else "block")
    return offload_pipeline(model, offload, CUDA), expected, size


def blocks_on_card(model):
    return [next(block.parameters()).is_cuda for block in model.single_transformer_blocks]


@pytest.mark.parametrize("kept", [0, 3, BLOCKS])
def test_only_the_blocks_that_are_not_kept_cross_the_bus_and_only_one_way(card, kept):
    model, expected, size = offloaded(kept)
    run(model)
    before = card.transferred
    card.reset_peak()
    assert torch.equal(run(model), expected)
    assert sum(blocks_on_card(model)) == kept
    assert (card.transferred - before) / size == pytest.approx(BLOCKS - kept, abs=0.1)
    assert (card.peak - card.allocated) // size == min(BLOCKS - kept, 2)


def test_the_next_block_is_on_its_way_while_one_runs(card):
    model, _, _ = offloaded()
    overlaps = []
    for block in model.single_transformer_blocks:
        block.proj_out.register_forward_hook(lambda *unused: overlaps.append(card.streams.has_unawaited_copy()))
    run(model)
    assert overlaps == [True] * (BLOCKS - 1) + [False]
    assert not [cause for cause in card.syncs if cause.startswith(("pageable", "stream", "synchronize"))]


@pytest.mark.parametrize(
    ("owner", "wait", "race"),
    [
        (card_streams.Stream, "wait_event", "is used before"),
        (card_streams.Stream, "wait_stream", "queued kernels"),
        (card_streams.Event, "synchronize", "Pinned memory"),
    ],
)
def test_the_card_notices_each_wait_that_is_left_out(owner, wait, race, monkeypatch):
    monkeypatch.setattr(owner, wait, lambda *unused: None)
    with pytest.raises(card_streams.RaceError, match=race), simulated_card():
        run(offloaded()[0])


def cut_short(model, error):
    def stop(*unused):
        raise error

    with model.single_transformer_blocks[2].proj_out.register_forward_hook(stop), pytest.raises(error):
        run(model)


def test_a_copy_that_is_dropped_on_its_way_is_awaited_first(monkeypatch):
    with simulated_card():
        CopyLane(CUDA, 16).send([torch.ones(4)])
    monkeypatch.setattr("dqc.generation.copy_lane._free_when_done", lambda *unused: None)
    with pytest.raises(card_streams.RaceError, match="was freed"), simulated_card():
        CopyLane(CUDA, 16).send([torch.ones(4)])


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_weights_may_change_after_a_call_that_was_cut_short(card, error):
    model, _, _ = offloaded(kept=1)
    cut_short(model, error)
    plain = flux(0, BLOCKS)
    for parameter in (*model.parameters(), *plain.parameters()):
        parameter.data.mul_(0.5)
    assert torch.equal(run(model), run(plain))
    assert sum(blocks_on_card(model)) == 1


def test_another_order_is_right_at_once_and_fetched_ahead_from_the_second_call(card):
    (model, _, size), plain = offloaded(), flux(0, BLOCKS)
    for each in (model, plain):
        each.single_transformer_blocks = each.single_transformer_blocks[::-1]
    with torch.inference_mode():
        assert torch.equal(run(model), run(plain))
    before = card.transferred
    assert torch.equal(run(model), run(plain))
    assert (card.transferred - before) // size == BLOCKS


@pytest.mark.slow
def test_kept_blocks_outlast_a_lora_and_leave_before_the_decoder(card):
    from peft import LoraConfig, get_peft_model_state_dict

    donor = toy().transformer
    donor.add_adapter(LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False))
    lora = {f"transformer.{name}": value for name, value in get_peft_model_state_dict(donor).items()}
    resident, pipe = toy("int8", device=CUDA), toy("int8", device=CUDA, offload="block:1MB")
    held = []

    def note(*unused):
        held.append(sum(weight.nbytes for weight in pipe.transformer.parameters() if weight.is_cuda))

    pipe.transformer.register_forward_hook(note)
    pipe.vae.decoder.register_forward_hook(note)
    paint(pipe)
    for each in (resident, pipe):
        each.load_lora_weights(dict(lora))
    assert torch.equal(paint(pipe), paint(resident))
    assert held[-1] == 0
    assert held[-2] > 800_000


def test_as_many_blocks_stay_as_fit_and_they_are_spread():
    chance = random.Random(0)
    for _ in range(200):
        sizes = dict(enumerate(chance.choices(range(1, 50), k=chance.randrange(1, 20))))
        room = chance.randrange(sum(sizes.values()) + 20)
        streamed = [sizes[key] for key in streamed_among(sizes, room)]
        spare = room - (sum(sizes.values()) - sum(streamed))
        assert 0 <= spare < min(streamed, default=spare + 1)
    assert streamed_among(dict.fromkeys(range(6), 10), 30) == [0, 2, 4]


def test_a_size_is_part_of_the_word():
    offload = pickle.loads(pickle.dumps(Offload.parse(" Block: 1.5 GB")))
    assert (offload, offload.kind, offload.kept_bytes) == ("block:1.5GB", "block", 1_500_000_000)
    for wrong in ("block:6", "block:", "model:6GB", "block:lots", "block:-1GB"):
        with pytest.raises(dqc.DqcError, match=r"[Ww]rite it like"):
            Offload.parse(wrong)
