import copy
import json
import pickle

import diffusers
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dqc
from dqc.backends import attention
from dqc.backends.attention import sparse
from dqc.speedups import SPEEDUPS, sparse_calls
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command
from tests.support.families import FAMILIES
from tests.support.sparse import reference_always_wins

# A picture of 64 px gives the toy 64 tokens, and one of 160 px gives it 400.
LONG = {"height": 160, "width": 160}


@pytest.fixture
def calls(monkeypatch):
    """Sequences count as long from 300 tokens."""
    for module in (sparse, sparse_calls):
        monkeypatch.setattr(module, "LEAST_TOKENS", 300)
    return reference_always_wins(monkeypatch)


def wan(setting=None, **keys):
    model = FAMILIES["Wan 2.1"].build()
    if setting:
        dqc.quantize(model, {"method": "none", "sparse_attention": setting, **keys})
    return model


def run(model, frames=4, side=20):
    torch.manual_seed(1)
    return model(torch.randn(1, 16, frames, side, side), torch.ones(1), torch.randn(1, 5, 32))[0]


@pytest.mark.parametrize(
    ("given", "setting"),
    [
        (0.25, 0.25),
        (" 25% ", 0.25),
        ("0,25", 0.25),
        ({"Share": "25%", "exact_steps": 0, "all_tokens": None}, 0.25),
        ({"share": 0.5, "Exact-Steps": 3}, {"share": 0.5, "exact_steps": 3}),
        *((off, None) for off in ("None", False, 1, {"share": 1, "exact_steps": 2})),
    ],
)
def test_a_setting_is_read_as_people_type_it(given, setting):
    recipe = dqc.Recipe.of({"method": "none", "sparse_attention": given})
    assert recipe.sparse_attention == dqc.Recipe.of(recipe.to_dict()).sparse_attention == setting


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *((share, "Write the share") for share in (0, 0.01, 25, -1, True, "nan", "half", [0.25], {"share": {}})),
        ({"exact_steps": 2}, "has no share"),
        ({"share": 0.25, "exact_step": 2}, "Did you mean 'exact_steps'"),
        ({"share": 0.25, "exact_steps": 0.2}, "how many of the first steps"),
        ({"share": 0.25, "all_tokens": "no"}, "true or false"),
        ({"share": 0.25, "Share": 0.5}, "twice"),
    ],
)
def test_anything_else_is_refused(given, message):
    with pytest.raises(dqc.DqcError, match=message):
        dqc.Recipe.of({"method": "none", "sparse_attention": given})


def test_it_starts_at_4096_tokens_and_says_so_below(monkeypatch, caplog):
    calls, model = reference_always_wins(monkeypatch), wan(0.25, ignore="blocks.1.attn1")
    assert torch.equal(run(model), run(wan()))
    assert "has under 4,096 tokens" in caplog.text
    operands = *torch.randn(3, 1, 1, 4096, 4), None, False, 0.5, 0.25, torch.ones(1, 1, dtype=torch.bool)
    sparse.sparse_attention(*(part[:, :, 1:] for part in operands[:3]), *operands[3:])
    assert not calls
    sparse.sparse_attention(*operands)
    assert len(calls) == 1


def test_ignore_takes_layers_out_and_the_plan_names_the_kernel(calls, caplog):
    model = wan(0.5, ignore="blocks.0.attn1")
    assert not torch.equal(run(model), run(wan()))
    assert ([call.share for call in calls], caplog.text) == ([0.5], "")
    rows = [(row.name, row.label, row.kernel) for row in dqc.plan_of(model) if row.method != "none"]
    assert rows == [("blocks.1.attn1", "sparse attention", "sparse_reference (native)")]
    with pytest.raises(dqc.DqcError, match="covers all 2 of its self-attention"):
        wan(0.5, ignore="*.attn1")


def test_the_first_steps_stay_exact_and_so_does_a_step_that_nothing_names(calls, caplog):
    model, exact = wan({"share": 0.25, "exact_steps": 2}), run(wan())
    for index in range(3):
        with dqc.denoising_step(index, 3):
            assert torch.equal(run(model), exact) == (index < 2)
    assert torch.equal(run(model), exact)
    assert "keeps every step exact" in caplog.text


def test_quantized_attention_takes_whatever_is_not_sparse_and_each_comes_off_alone(calls):
    model, quantized = wan(0.25, attention="int8"), wan("none", attention="int8")
    assert torch.equal(run(model, frames=1), run(quantized, frames=1))
    assert not torch.equal(run(model), run(quantized))
    assert len(calls) == 2
    dqc.quantize(without_sparsity := copy.deepcopy(model), {"method": "none", "sparse_attention": "none"})
    assert torch.equal(run(without_sparsity), run(quantized))
    dqc.quantize(model, {"method": "none", "attention": "none"})
    assert torch.equal(run(model), run(wan(0.25)))


def test_it_is_saved_reloaded_and_pickled(calls, tmp_path):
    model = wan({"share": 0.3, "exact_steps": 1}, ignore="blocks.0.attn1")
    dqc.save(model, tmp_path / "saved")
    with dqc.denoising_step(1, 2):
        expected = run(model)
        assert torch.equal(run(dqc.load(tmp_path / "saved")), expected)
        assert torch.equal(run(pickle.loads(pickle.dumps(model))), expected)
        assert len(calls) == 3
        assert torch.equal(
            run(dqc.load(tmp_path / "saved", {"method": "none", "sparse_attention": "none"})), run(wan())
        )
    stored = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["sparse_attention"]
    assert stored == {"share": 0.3, "exact_steps": 1, "all_tokens": False, "layers": ["blocks.1.attn1"]}
    speedup = SPEEDUPS["sparse_attention"]
    with pytest.raises(dqc.DqcError, match="Upgrade dqc"):
        speedup.parse_state(stored | {"block": 128})
    with pytest.raises(dqc.DqcError, match="no such self-attention"):
        speedup.apply(wan(), stored | {"layers": ["blocks.1.attn2"]})


class Bare(nn.Module):
    def forward(self, *args, **kwargs):
        return F.scaled_dot_product_attention(*args, **kwargs)


def test_a_model_whose_tokens_are_not_known_is_refused_unless_all_may_be_summarized(calls):
    class Reordered(diffusers.WanTransformer3DModel):
        def forward(self, *args):
            return super().forward(*args)

    for model in (Bare(), Reordered(**FAMILIES["Wan 2.1"].small)):
        with pytest.raises(dqc.DqcError, match="all_tokens: true"):
            dqc.quantize(model, {"method": "none", "sparse_attention": 0.25})
    dqc.quantize(model := Bare(), {"method": "none", "sparse_attention": {"share": 0.25, "all_tokens": True}})
    operands = torch.randn(3, 1, 2, 320, 8, requires_grad=True)
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(layer(*operands).sum(), operands)[0] for layer in (model, Bare()))
    assert torch.equal(ours, theirs)
    assert len(calls) == 1


def test_calls_that_it_cannot_account_for_stay_exact_with_a_warning(calls, caplog):
    query, key, value = torch.randn(3, 1, 2, 320, 8)
    for is_causal, tokens, message in ((True, 320, "is causal"), (False, 310, "has other tokens")):
        out = sparse.sparse_attention(query, key, value, None, is_causal, 0.3, 0.25, torch.ones(1, tokens).bool())
        assert torch.equal(out.transpose(1, 2), Bare()(query, key, value, is_causal=is_causal, scale=0.3))
        assert message in caplog.text
    model, inputs = wan(0.25), (torch.randn(1, 16, 4, 20, 20), torch.ones(1), torch.randn(1, 5, 32))
    assert torch.equal(model.forward(*inputs)[0], wan()(*inputs)[0])
    assert "not its `forward`" in caplog.text
    assert not calls


@pytest.mark.slow
def test_a_warm_pipeline_with_a_step_cache_compiles_nothing_for_any_step_or_length(calls):
    def draw(**size):
        calls.clear()
        return pipe("a red circle", num_inference_steps=6, generator=torch.manual_seed(0), output_type="pt", **size)[0]

    setting = {"share": 0.25, "exact_steps": 2}
    pipe = dqc.load(TOY_FLUX, {"method": "none", "sparse_attention": setting, "step_cache": [0, 1, 2, 4]}, dtype="fp32")
    layers = sum(row.method == "sparse" for row in dqc.plan_of(pipe))
    sizes = LONG, {"height": 64, "width": 64}, {"height": 176, "width": 160}
    expected = [draw(max_sequence_length=16, **size) for size in sizes]
    assert len(calls) == 2 * layers
    attention.forget_choices()
    stats = dqc.compile_blocks(pipe, backend="eager", fullgraph=True)
    dqc.warm_up(pipe, [LONG], max_sequence_length=16)
    stats.forbid_recompiles = True
    torch.testing.assert_close([draw(max_sequence_length=16, **size) for size in sizes], expected)
    assert len(calls) == 2 * layers


def test_the_command_line_takes_it_and_other_tools_layouts_refuse_it(tmp_path):
    flags = "quantize", TOY_FLUX, "-m", "fp8", "--sparse-attention", "25%"
    plan = json.loads(dqc_command(*flags, "--dry-run", "--json").stdout)
    assert plan["sparse_attention"]["transformer"]["share"] == 0.25
    assert "cannot hold sparse_attention" in dqc_command(*flags, "--format", "modelopt", "-o", tmp_path / "out").stderr


def test_tune_is_offered_it_only_for_long_sequences():
    def trials(**arguments):
        return SPEEDUPS["sparse_attention"].trials(20, None, arguments)

    assert trials(height=512, width=512) == trials(height=480, width=832, num_frames=1) == []
    assert trials(height=1024, width=1024) == trials(height=480, width=832, num_frames=81) == trials()
    assert trials()[:2] == [0.25, {"share": 0.25, "exact_steps": 4}]
