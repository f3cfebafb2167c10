"""What can be known of sparse attention on a GPU without one: that it compiles, fits, and never waits for the card."""

import pytest
import torch

from benchmarks.ahead_of_time import CARDS, Launch
from benchmarks.gpu_cost.pretend_card import DEVICE, GeneratedKernel, pretend_card, schedule_of
from dqc.kernels.sparse import flex
from dqc.kernels.sparse.blocks import Context, make_blocks

HEADS, TOKENS, WIDTH = 20, 32704, 128


def wans_blocks(device):
    query, key, value = (torch.empty(HEADS, TOKENS, WIDTH, dtype=torch.bfloat16, device=device) for _ in range(3))
    context = Context(key[:, :56], value[:, :56], torch.empty(56, device=device))
    return make_blocks(query, key, value, context, WIDTH**-0.5, 0.25)


def test_ordering_choosing_and_listing_read_no_value_on_the_host():
    """A tensor on `meta` has none to read."""
    query, key, *_ = flex.arguments_for(wans_blocks("meta"))
    assert (query.shape[2], key.shape[2]) == (TOKENS, 512 + 64 + TOKENS)


@pytest.mark.sweep
@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize("capability", CARDS)
def test_inductor_makes_one_kernel_that_fits_the_card(capability, warps):
    card, blocks = CARDS[capability], wans_blocks("meta")
    torch.compiler.reset()
    flex._compiled.cache_clear()
    with pretend_card(card) as mode:
        with mode:
            tensors = [torch.empty(part.shape, dtype=part.dtype, device=DEVICE) for part in flex.arguments_for(blocks)]
        flex.mark_lengths(tensors)
        schedule = schedule_of(lambda: flex._compiled()(*tensors, blocks.scale, warps))
        (kernel,) = schedule
        assert isinstance(kernel, GeneratedKernel)
        launch = Launch(card, None, (1,), (), {})
        launch.compiled, _ = next(kernel.variants())
    assert launch.compiled.metadata.target.arch == capability
    assert launch.compiled.metadata.shared <= card.shared_bytes
    assert launch.spilled_bytes == 0 or warps == 4  # Four spill a few registers, and the race weighs that.
