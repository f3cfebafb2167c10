import copy
import pickle

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import dqc
from dqc.kernels import attention as reference
from dqc.models.roles import Role
from dqc.speedups import takeover
from tests.support.attention import hard_operands
from tests.support.families import FAMILIES
from tests.support.largest import Largest
from tests.support.models import flux, relative_error, run_flux, unet

LIMITS = {"int8": 0.02, "fp8": 0.06}


class Bare(nn.Module):
    def forward(self, *args, **kwargs):
        return F.scaled_dot_product_attention(*args, **kwargs)


def quantized(model, mode="int8", **keys):
    dqc.quantize(model, {"method": "none", "attention": mode, **keys})
    return model


@pytest.fixture
def calls(monkeypatch):
    made, real = [], takeover.quantized_attention
    monkeypatch.setattr(takeover, "quantized_attention", lambda *given: made.append(1) or real(*given))
    return made


@settings(max_examples=80)
@given(
    mode=st.sampled_from(list(LIMITS)),
    batch=st.sampled_from([(), (2,), (2, 3)]),
    heads=st.sampled_from([(1, 1), (4, 4), (4, 2), (4, 1)]),
    lengths=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    widths=st.tuples(st.sampled_from([3, 24, 64, 72, 160, 300]), st.sampled_from([8, 64])),
    masking=st.sampled_from([None, "causal", "keys", "rows", "bias", "lowest"]),
    scale=st.sampled_from([None, 0.02, -0.05]),
)
def test_any_call_that_torch_takes_gives_what_torch_gives(mode, batch, heads, lengths, widths, masking, scale):
    torch.manual_seed(0)
    query = torch.randn(*batch, lengths[0], heads[0], widths[0]).transpose(-3, -2)
    key, value = (torch.randn(*batch, heads[1], lengths[1], width) for width in widths)
    rows = torch.rand(lengths) < 0.7
    rows[0] = False
    masks = {
        "keys": torch.rand(*batch, 1, 1, lengths[1]) < 0.7,
        "rows": rows,
        "bias": torch.randn(heads[0], *lengths).masked_fill(~rows, -torch.inf),
        "lowest": torch.where(rows, 0, torch.finfo().min),
    }
    options = {"is_causal": masking == "causal", "scale": scale, "enable_gqa": True}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = Bare()(query, key, value, masks.get(masking), **options)
    actual = quantized(Bare(), mode)(query, key, value, attn_mask=masks.get(masking), **options)
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= LIMITS[mode] * expected.norm()
    assert torch.equal(actual.abs().amax(-1) == 0, expected.abs().amax(-1) == 0)


@pytest.mark.parametrize("mode", LIMITS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_huge_keys_values_and_padding_make_no_black_picture(mode, dtype):
    query, key, value, mask = hard_operands(dtype)
    expected = Bare()(query.double(), key.double(), value.double(), mask)
    layer = quantized(Bare(), mode)
    actual = layer(query, key, value, mask)
    assert max(relative_error(actual[:, head], expected[:, head]) for head in range(2)) < LIMITS[mode]
    query[0, 0, 5, 0] = torch.nan
    assert layer(query, key, value, mask).isnan().any(-1).nonzero().tolist() == [[0, 0, 5]]


def test_the_reference_holds_no_more_scores_as_the_length_grows(monkeypatch):
    operands = *torch.randn(3, 1, 1, 600, 32), torch.rand(1, 1, 1, 600) < 0.9, True, 0.2, "fp8"
    whole = reference.reference_attention(*operands)
    monkeypatch.setattr(reference, "CHUNK", 1 << 14)
    with Largest() as largest:
        torch.testing.assert_close(reference.reference_attention(*operands), whole)
    assert largest.values <= 3 * 600 * 32


@pytest.mark.parametrize("name", FAMILIES)
def test_it_reaches_every_softmax_attention_in_every_familys_blocks(name, calls):
    family = FAMILIES[name]
    expected = family.run(model := family.build())
    rows = [row for row in dqc.quantize(model, {"method": "none", "attention": "int8"}) if row.role is Role.ATTENTION]
    assert 0 < relative_error(family.run(model), expected) < 0.01
    assert len(calls) == sum(row.method == "int8" for row in rows) > 0


def test_it_reaches_transformers_models_and_says_where_it_cannot(calls, caplog):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.Qwen2Model(transformers.Qwen2Config(vocab_size=9, num_key_value_heads=2, **sizes)).eval()
    inputs = {"input_ids": torch.randint(9, (2, 7)), "attention_mask": torch.tensor([[1] * 7, [1] * 4 + [0] * 3])}
    expected = model(**inputs)[0]
    assert 0 < relative_error(quantized(model)(**inputs)[0], expected) < 0.01
    assert (len(calls), caplog.text) == (2, "")
    model.set_attn_implementation("eager")
    model(**inputs)
    assert "Qwen2Attention stays exact" in caplog.text


def test_ignore_limits_it_by_layer_and_the_plan_shows_that(calls):
    recipe = {"method": "fp8", "attention": "fp8", "ignore": ["transformer_blocks.0.attn", "single_*.1.*"]}
    plan = dqc.quantize(model := flux(), recipe)
    run_flux(model)
    assert [row.method for row in plan if row.role is Role.ATTENTION] == ["none", "fp8", "fp8", "none"]
    assert next(row for row in plan if row.name == "transformer_blocks.0.attn.to_q").method == "fp8"
    assert (len(calls), "emulates quantized attention" in " ".join(plan.notes)) == (2, True)
    for ignore, message in (("*.attn", "covers all 4"), ("*.atn", "matches no layer")):
        with pytest.raises(dqc.DqcError, match=message):
            quantized(flux(), ignore=ignore)
    with pytest.raises(dqc.DqcError, match="its blocks have none"):
        quantized(nn.Sequential(nn.Linear(4, 4)))


def test_it_can_be_copied_pickled_and_taken_off():
    exact, model = run_flux(flux()), quantized(flux())
    expected = run_flux(model)
    assert all(
        torch.equal(run_flux(one), expected) for one in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    )
    assert torch.equal(run_flux(quantized(model, "none")), exact)


def test_autocast_and_gradients_are_as_in_torch():
    layer, operands = quantized(Bare()), torch.randn(3, 1, 2, 9, 16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(*operands), layer(*operands.bfloat16()))
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(one(*operands).sum(), operands)[0] for one in (layer, Bare()))
    assert torch.equal(ours, theirs)


def test_compiled_blocks_have_no_graph_break_and_share_one_graph():
    model = quantized(flux(0, 3))
    expected = [run_flux(model, image) for image in (20, 33)]
    stats = dqc.compile_blocks(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close([run_flux(model, image) for image in (20, 33)], expected)
    assert stats.graphs == 1


def test_an_attention_that_is_itself_a_block_compiles_too():
    model, sample = quantized(unet(), "fp8"), torch.randn(1, 3, 16, 16)
    block, inputs = model.mid_block.attentions[0], torch.randn(1, 32, 8, 8)
    assert not torch.equal(model(sample, 5)[0], unet()(sample, 5)[0])
    expected = block(inputs)
    dqc.compile_blocks(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(block(inputs), expected)
    with pytest.raises(dqc.DqcError, match="Quantize first"):
        quantized(model, "int8")
