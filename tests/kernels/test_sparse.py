"""Sparse attention as a function of tensors."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from dqc.kernels.sparse import blocks as blocks_module
from dqc.kernels.sparse.attention import Sparsity, block_sparse_attention
from dqc.kernels.sparse.blocks import Context, make_blocks, overhead
from dqc.kernels.sparse.ordering import BLOCK, block_order
from dqc.kernels.sparse.reference import reference_blocks
from tests.support.attention import hard_operands
from tests.support.largest import Largest
from tests.support.models import relative_error
from tests.support.sparse import clustered

EVERY_TOKEN = torch.ones(1, 1, dtype=torch.bool)


def sparse(query, key, value, mask=None, share=0.25, is_picture=EVERY_TOKEN, kernel=reference_blocks):
    scale = query.shape[3] ** -0.5
    return block_sparse_attention(query, key, value, mask, scale, Sparsity(share, is_picture), kernel).transpose(1, 2)


def exact(query, key, value, mask=None):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def every_block(blocks):
    return reference_blocks(blocks._replace(chosen=torch.ones_like(blocks.chosen)))


@settings(max_examples=25)
@given(
    tokens=st.integers(250, 460),
    heads=st.sampled_from([(1, 1), (4, 2), (2, 1)]),
    widths=st.tuples(st.sampled_from([3, 24]), st.sampled_from([8, 24])),
    masking=st.sampled_from([None, "keys", "bias", "lowest", "square", "raised", "heads", "chunks", "nothing"]),
    text=st.integers(0, 70),
)
def test_with_every_block_chosen_any_length_mask_and_grouping_gives_torchs_result(tokens, heads, widths, masking, text):
    torch.manual_seed(0)
    query = torch.randn(2, tokens, heads[0], widths[0]).transpose(1, 2)
    key, value = (torch.randn(2, heads[1], tokens, width) for width in widths)
    seen, places = torch.rand(2, 1, 1, tokens) < 0.95, torch.arange(tokens)
    masks = {
        "keys": seen,
        "bias": torch.randn(1, 1, 1, tokens) * (places < 30) - 3,
        "lowest": torch.where(seen, 0, torch.finfo().min),
        "square": seen & seen.mT,
        "raised": (seen & seen.mT).float(),
        "heads": torch.rand(1, heads[0], 1, tokens) < 0.9,
        "chunks": (places // 300 <= places[:, None] // 300)[None, None],
        "nothing": torch.zeros_like(seen),
    }
    actual = sparse(query, key, value, masks.get(masking), is_picture=places[None] >= text, kernel=every_block)
    torch.testing.assert_close(actual, exact(query, key, value, masks.get(masking)), atol=2e-5, rtol=0)


def test_the_reference_is_one_softmax_over_chosen_keys_other_summaries_and_the_context():
    query, key, value = (tensor[0] for tensor in clustered(2, 320, 16))
    blocks = make_blocks(query, key, value, Context(key[:, :3], value[:, :3], torch.tensor([0.0, 1, -1])), 0.25, 0.7)
    rows = blocks.chosen.repeat_interleave(BLOCK, 1)
    context = torch.ones(2, 320, 3, dtype=torch.bool)
    is_seen = torch.cat([F.pad(~rows, (0, 59)), F.pad(context, (0, 61)), rows.repeat_interleave(BLOCK, 2)], 2)
    bias = blocks.bias[:, None].masked_fill(~is_seen, -math.inf)
    torch.testing.assert_close(reference_blocks(blocks), exact(blocks.query, blocks.key, blocks.value, bias))


def test_a_summary_is_exact_for_a_block_of_equal_keys():
    query, value = torch.randn(2, 1, 2, 512, 16)
    key = torch.randn(1, 2, 1, 16).expand_as(query)
    torch.testing.assert_close(sparse(query, key, value), exact(query, key, value))


def test_ordering_choosing_and_summaries_each_earn_their_keep(monkeypatch):
    def at_random(blocks):
        return reference_blocks(blocks._replace(chosen=blocks.chosen[:, :, torch.randperm(26)]))

    def without_summaries(blocks):
        return reference_blocks(blocks._replace(bias=blocks.bias.index_fill(1, torch.arange(BLOCK), -math.inf)))

    operands = clustered(2, 26 * BLOCK, 16)
    expected = exact(*operands)
    error = relative_error(sparse(*operands), expected)
    assert error < 0.02
    for spoiled in (at_random, without_summaries):
        assert relative_error(sparse(*operands, kernel=spoiled), expected) > 2 * error
    monkeypatch.setattr(blocks_module, "block_order", lambda query, key: torch.arange(26 * BLOCK).expand(2, -1))
    assert relative_error(sparse(*operands), expected) > 2 * error


@pytest.mark.parametrize("fill", [torch.randn, torch.zeros])
def test_the_work_is_the_share_even_when_every_score_ties(fill):
    query, key, value = fill(3, 2, 40 * BLOCK, 8)
    blocks = make_blocks(query, key, value, Context(key[:, :0], value[:, :0], torch.zeros(0)), 0.3, 0.25)
    assert (blocks.chosen.float().mean((1, 2)) + overhead(40)).tolist() == pytest.approx([0.25] * 2, abs=1e-3)
    assert blocks.chosen.diagonal(dim1=1, dim2=2).all()
    assert blocks.key.isfinite().all()
    assert torch.equal(block_order(query, key).sort().values, torch.arange(40 * BLOCK).expand(2, -1))


def test_text_sees_everything_exactly_and_is_seen_exactly():
    query, key, value = torch.randn(3, 1, 2, 552, 16)
    is_picture = torch.ones(1, 552, dtype=torch.bool)
    is_picture[:, 100:140] = False
    actual, expected = sparse(query, key, value, is_picture=is_picture), exact(query, key, value)
    torch.testing.assert_close(actual[:, :, 100:140], expected[:, :, 100:140])
    assert relative_error(actual, expected) > 0.1
    # Each text token's value marks a channel, so the ratio of two channels is that of two weights.
    value = torch.zeros_like(value)
    value[:, :, 100, 0] = value[:, :, 139, 1] = 1
    actual, expected = sparse(query, key, value, is_picture=is_picture), exact(query, key, value)
    torch.testing.assert_close(actual[..., 0] / actual[..., 1], expected[..., 0] / expected[..., 1], rtol=1e-4, atol=0)


def test_a_head_gets_the_same_whatever_heads_and_samples_are_beside_it():
    query, key, value = torch.randn(3, 2, 4, 512, 16)
    alone = sparse(query[1:, 2:], key[1:, 2:], value[1:, 2:])
    torch.testing.assert_close(alone, sparse(query, key, value)[1:, 2:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_huge_keys_values_and_padding_make_no_black_picture_and_a_nan_is_not_hidden(dtype):
    query, key, value, mask = hard_operands(dtype, 400, 400)
    expected = exact(query.double(), key.double(), value.double(), mask)
    assert sparse(query, key, value, mask).isfinite().all()
    assert relative_error(sparse(query, key, value, mask, kernel=every_block), expected) < 0.02
    key[0, 0, 5, 0] = torch.nan
    assert sparse(query, key, value, mask).isnan().all(-1).all(-1).tolist() == [[True, False]]


def test_no_tensor_holds_a_score_for_each_query_and_block(monkeypatch):
    query, key, value = torch.randn(3, 1, 128 * BLOCK, 4)
    arguments = query, key, value, Context(key[:, :0], value[:, :0], torch.zeros(0)), 0.5, 0.25
    whole = make_blocks(*arguments)
    monkeypatch.setattr(blocks_module, "CPU_SCORES", 1 << 15)
    with Largest() as largest:
        in_pieces = make_blocks(*arguments)
    assert (whole.chosen != in_pieces.chosen).sum() <= 2
    assert largest.values <= 16 * query.shape[1]  # The tree's features, where the scores would be 128 for each query.
