import fnmatch
import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dqc
from dqc.layers import quant_layers
from dqc.models.inventory import weight_bytes
from dqc.models.patterns import Patterns
from dqc.planning.selection import select
from tests.support.families import FAMILIES
from tests.support.models import flux, run_flux, toy, unet


def labels(plan):
    return {row.full_name: row.spec.label if row.spec else "none" for row in plan}


def test_the_default_plan_for_flux():
    model = flux()
    before = weight_bytes(model)
    plan = dqc.quantize(model, "fp8")
    chosen = labels(plan)
    assert chosen["transformer_blocks.0.attn.to_q"] == chosen["single_transformer_blocks.1.proj_out"] == "fp8"
    assert chosen["transformer_blocks.1.norm1_context.linear"] == "fp8 weight-only"
    assert {chosen[name] for name in chosen if "blocks" not in name} == {"none"}
    assert plan.source_bytes == before
    assert plan.bytes == sum(parameter.untyped_storage().nbytes() for parameter in model.parameters()) < before
    assert all(row.why and ("emulated" if row.emulated else "native") in row.kernel for row in plan if row.spec)


def test_blocks_are_discovered_where_none_are_declared():
    chosen = labels(dqc.quantize(unet(), "int8"))
    assert chosen["mid_block.resnets.0.conv1"] == chosen["mid_block.resnets.0.time_emb_proj"] == "int8 weight-only"
    assert chosen["mid_block.attentions.0.to_q"] == "int8"
    kept = {name for name, label in chosen.items() if label == "none"}
    assert kept == {"conv_in", "conv_out", "time_embedding.linear_1", "time_embedding.linear_2"}


def test_ignore_beats_overrides_which_beat_include():
    recipe = {
        "method": "mxfp4",
        "activations": "none",
        "include": ["*.attn.*", "x_embedder"],
        "ignore": ["*.to_k"],
        "overrides": {"transformer_blocks.0.*": "int8", "*.0.attn.to_v": "none"},
    }
    chosen = labels(dqc.quantize(flux(), recipe))
    assert chosen["x_embedder"] == chosen["transformer_blocks.1.attn.to_q"] == "mxfp4 weight-only"
    assert chosen["transformer_blocks.0.ff.net.2"] == "int8 weight-only"
    for name in ("0.attn.to_k", "0.attn.to_v", "1.ff.net.2"):
        assert chosen[f"transformer_blocks.{name}"] == "none"


def test_a_pipeline_quantizes_its_denoiser_and_what_is_named_but_no_fp32_island():
    pipe = toy()
    chosen = labels(dqc.quantize(pipe, {"method": "fp8", "components": {"text_encoder_2": "int8"}}))
    assert chosen["text_encoder_2.encoder.block.0.layer.0.SelfAttention.q"] == "int8"
    assert chosen["text_encoder_2.encoder.block.0.layer.1.DenseReluDense.wo"] == "none"
    assert quant_layers(pipe.transformer)
    assert not quant_layers(pipe.vae)
    assert not quant_layers(pipe.text_encoder)


def test_the_method_none_changes_nothing():
    model = flux()
    before = run_flux(model)
    assert set(labels(dqc.quantize(model, "none")).values()) == {"none"}
    assert torch.equal(run_flux(model), before)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"ignore": ["*.to_qq"]}, "matches no layer. Did you mean 'to_q'"),
        ({"ignore": ["transformer_blocks.0"]}, r"Did you mean 'transformer_blocks\.0\.\*'"),
        ({"overrides": {"nothing": "int8"}}, "matches no layer"),
        ({"ignore": ["*"]}, "quantizes no layer"),
        ({"components": {"vae": "int8"}}, "one model"),
    ],
)
def test_a_recipe_that_would_do_nothing_is_an_error(extra, message):
    with pytest.raises(dqc.DqcError, match=message):
        dqc.quantize(flux(), {"method": "fp8", **extra})


def test_a_nan_weight_is_named_and_the_model_is_left_whole():
    model = flux()
    model.single_transformer_blocks[1].proj_out.weight[3, 3] = torch.nan
    with pytest.raises(dqc.DqcError, match=r"single_transformer_blocks\.1\.proj_out\.weight"):
        dqc.quantize(model, "int8")
    assert not quant_layers(model)


def test_quantizing_twice_is_refused():
    model = flux()
    dqc.quantize(model, "int8")
    with pytest.raises(dqc.DqcError, match="already quantized"):
        dqc.quantize(model, "fp8")


def test_tied_and_customized_layers_are_kept_with_the_reason():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.MultiheadAttention(8, 1))
    model[1].weight = model[0].weight
    whys = [row.why for row in dqc.quantize(model, "int8") if not row.spec]
    assert whys[3:] == ["not a linear layer, a convolution or experts"]
    assert "shared" in whys[0]
    assert "not supported" in whys[2]


def test_a_sizeable_tensor_outside_any_layer_has_a_row_and_can_be_named_in_ignore():
    model = nn.ModuleDict({"words": nn.Embedding(500, 8), "few": nn.Embedding(2, 8), "layer": nn.Linear(8, 8)})
    model.register_buffer("positions", torch.zeros(1, 90, 8))
    plan = dqc.quantize(model, {"method": "int8", "ignore": "words"})
    assert {row.name: row.bytes for row in plan if row.role == "other"} == {"words": 16_000, "positions": 2880}


def test_a_model_that_stays_large_gets_overrides_that_shrink_it():
    def planned(**keys):
        model = FAMILIES["SD 1.5"].build().to(torch.bfloat16)
        plan = dqc.quantize(model, {"method": "fp8", **keys})
        return plan.bytes / plan.source_bytes, [note for note in plan.notes if "To shrink it" in note]

    share, (note,) = planned()
    assert share > 0.7
    assert f"keeps {share:.0%}" in note
    assert planned(overrides=json.loads(re.search(r"overrides: (\{.*\})", note)[1]))[0] < 0.65
    assert not planned(include="*")[1]
    assert "ignore fewer" in planned(include="*", ignore="*.resnets.*")[1][0]


@given(st.lists(st.text("ab.1*?[]!-", max_size=6), max_size=8, unique=True), st.text("ab.1[]", max_size=5))
def test_indexed_patterns_match_as_fnmatch_does(patterns, name):
    patterns = [*(pattern for pattern in patterns if pattern != f"*{name[1:3]}*"), f"*{name[1:3]}*"]
    expected = [pattern for pattern in patterns if fnmatch.filter([name, f"b.{name}"], pattern)]
    assert Patterns(patterns).matching("b", name) == expected


@pytest.mark.parametrize("pattern", ["{}.proj", "{}.*", "*.{}.proj"])
def test_the_matches_tried_grow_linearly_with_the_overrides(pattern, monkeypatch):
    tried = []
    monkeypatch.setattr(
        "dqc.models.patterns.fnmatchcase", lambda *pair: not tried.append(pair) and fnmatch.fnmatch(*pair)
    )
    for count in (50, 500):
        tried.clear()
        model = nn.ModuleList(nn.ModuleDict({"proj": nn.Linear(1, 1, device="meta")}) for _ in range(count))
        recipe = dqc.Recipe(method="fp8", overrides={pattern.format(index): "int8" for index in range(count)})
        decisions = select(recipe, {"unet": recipe}, {"unet": model})["unet"]
        assert {decision.spec.method for decision in decisions.values()} == {"int8"}
        assert len(tried) < 12 * count
