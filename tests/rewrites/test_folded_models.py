"""What people do with a folded model works, or is refused with the cure."""

import copy
import math

import diffusers
import peft
import pytest
import torch

import dqc
from dqc.generation.offload import offload_model
from dqc.layers.folded import folded_layers
from tests.support.folding import FOLDING, foldable, foldable_unet, folded_rows, run
from tests.support.loras import factors, save
from tests.support.models import relative_error
from tests.support.simulated_card import simulated_card

H3, QWEN = "MiniMax-H3", "Qwen-Image"
CURE = "fold_modulation: false"
# With it, the fold's error is all that there is.
ONLY_MODULATION = {"method": "int8", "include": ["*adaln_proj*"]}


def folded(name=H3, recipe="int8"):
    model = foldable(name)
    assert folded_rows(dqc.quantize(model, recipe))
    return model


def with_adapter(model, target, **options):
    torch.manual_seed(2)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=[target], init_lora_weights=False, **options))
    return model


@pytest.mark.parametrize("timestep", [-0.01, 1.01, 500, math.nan])
def test_a_timestep_outside_the_range_is_an_error(timestep):
    with pytest.raises(dqc.DqcError, match=f"not between 0 and 1.*{CURE}"):
        run(H3, folded(), timestep=torch.tensor([0.5, timestep]))


@pytest.mark.slow
@pytest.mark.parametrize("is_whole", [False, True])
def test_also_when_compiled(is_whole):
    model = folded()
    expected = run(H3, model)
    if is_whole:
        model.compile(backend="aot_eager", fullgraph=True)
    else:
        stats = dqc.compile_blocks(model, backend="eager", fullgraph=True)
    assert relative_error(run(H3, model), expected) < 1e-3
    assert is_whole or stats.graphs == 2  # The refiner's block, and one for the others.
    with pytest.raises((dqc.DqcError, RuntimeError), match="not between 0 and 1"):
        run(H3, model, timestep=torch.tensor([0.5, 2]))


def test_a_cast_autocast_and_a_copy_pass_the_guards():
    model = folded()
    expected, twin = run(H3, model), copy.deepcopy(model).to(torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(run(H3, model), expected) < 0.03
    assert torch.equal(twin.time_basis, model.time_basis)
    model.time_basis.zero_()
    assert relative_error(run(H3, twin), expected) < 0.03


def test_an_adapter_on_folded_layers_is_exact_and_can_be_unloaded():
    model, dense = folded(H3, ONLY_MODULATION), with_adapter(foldable(H3), "adaln_proj.linear")
    before, expected = run(H3, model), run(H3, dense)
    with_adapter(model, "adaln_proj.linear")
    assert relative_error(run(H3, model), expected) < 1e-2 * relative_error(before, expected)
    with pytest.raises(dqc.DqcError, match="lora=FILE"):
        model.fuse_lora()
    model.unload_lora()
    assert torch.equal(run(H3, model), before)


@pytest.mark.slow
def test_qwen_images_loras_on_img_mod_load_as_ever():
    model, dense = folded(QWEN, {"method": "int8", "include": "*_mod.*"}), foldable(QWEN)
    before, names = run(QWEN, model), (".lora_B.weight", ".lora_A.weight")
    state = {}
    for block in range(2):
        state |= factors(f"transformer.transformer_blocks.{block}.img_mod.1", 768, 128, suffixes=names)[0]
    for each in (model, dense):
        diffusers.QwenImagePipeline.load_lora_into_transformer(dict(state), each)
    assert relative_error(run(QWEN, model), run(QWEN, dense)) < 0.01 * relative_error(before, run(QWEN, dense))


def test_dora_is_refused_since_it_needs_the_whole_weight():
    with pytest.raises(dqc.DqcError, match=f"DoRA.*{CURE}"):
        with_adapter(folded(), "adaln_proj.linear", use_dora=True)


def test_an_adapter_on_the_embedder_is_refused_fused_or_not():
    model = with_adapter(folded(), "time_embedder.linear_2")
    with pytest.raises(dqc.DqcError, match=f"time embedder has changed.*{CURE}"):
        run(H3, model)
    model.fuse_lora()
    model.unload_lora()
    with pytest.raises(dqc.DqcError, match="time embedder has changed"):
        run(H3, model)


def test_a_merged_lora_may_change_the_embedder_and_the_folded_layers(tmp_path):
    foldable(H3).save_pretrained(tmp_path / "model")
    shapes = {"time_embedder.linear_2": (128, 64), "transformer_blocks.0.adaln_proj.linear": (576, 128)}
    tensors = {key: value for name, shape in shapes.items() for key, value in factors(name, *shape)[0].items()}
    lora = f"{save(tmp_path / 'lora.safetensors', tensors)}:0.05"
    model, expected = dqc.load(tmp_path / "model", ONLY_MODULATION, lora=lora), dqc.load(tmp_path / "model", lora=lora)
    assert len(folded_layers(model)) == 2
    effect = relative_error(run(H3, foldable(H3)), run(H3, expected))
    assert relative_error(run(H3, model), run(H3, expected)) < 1e-2 * effect


def test_an_update_gives_what_a_fresh_load_would_unless_it_changes_the_embedder():
    model, trained = folded(), foldable(H3)
    for parameter in trained.transformer_blocks.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    state = copy.deepcopy(trained.state_dict())
    dqc.update_weights(model, state)
    dqc.quantize(trained, "int8")
    assert torch.equal(run(H3, model), run(H3, trained))
    with pytest.raises(dqc.DqcError, match=CURE):
        dqc.update_weights(model, {name: values * 1.001 for name, values in state.items()})
    assert torch.equal(run(H3, model), run(H3, trained))


def test_state_dicts_fit_only_a_model_that_is_folded_alike():
    model, unfolded = folded(), foldable(H3)
    dqc.quantize(unfolded, {"method": "int8", "fold_modulation": False})
    model.load_state_dict(folded().state_dict())
    for receiver, giver in ((model, unfolded), (unfolded, model)):
        with pytest.raises(dqc.DqcError, match="folded"):
            receiver.load_state_dict(giver.state_dict(), strict=False)


def test_a_dense_model_that_copies_its_blocks_gets_their_modulation():
    """As a ControlNet is built."""
    model, receiver = folded(H3, ONLY_MODULATION), foldable(H3)
    for parameter in receiver.transformer_blocks.parameters():
        parameter.data.zero_()
    receiver.transformer_blocks.load_state_dict(model.transformer_blocks.state_dict(), strict=False)
    assert relative_error(run(H3, receiver), run(H3, foldable(H3))) < 1e-3


def test_calibration_fits_the_other_layers():
    model = foldable(H3)
    plan = dqc.quantize(model, {"method": "int8", "gptq": True}, inputs=[FOLDING[H3].inputs() for _ in range(2)])
    assert len(folded_rows(plan)) == 2
    assert relative_error(run(H3, model), run(H3, foldable(H3))) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("how", ["on the card", "blocks", "leaves", "accelerate"])
def test_offloading(how, tmp_path):
    import accelerate

    foldable(H3).save_pretrained(tmp_path)
    expected, card = run(H3, dqc.load(tmp_path, ONLY_MODULATION)), torch.device("cuda", 0)
    with simulated_card():
        model = dqc.load(tmp_path, ONLY_MODULATION, device=card if how == "on the card" else "cpu")
        if how == "blocks":
            offload_model(model, card)
        elif how == "leaves":
            model.enable_group_offload(card, offload_type="leaf_level")
        elif how == "accelerate":
            accelerate.cpu_offload(model, card, offload_buffers=True)
        torch.manual_seed(1)
        inputs = {name: value.to(card) for name, value in FOLDING[H3].inputs().items()}
        for _ in range(2):
            assert relative_error(run(H3, model, **inputs).cpu(), expected) < 1e-3


@pytest.mark.slow
def test_compare_scores_folded_layers_and_tune_leaves_them_folded(without_lpips, tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.tools.tune.sensitivity.CALLS", 2)
    monkeypatch.setattr("dqc.tools.tune.search.MOST_RECIPES", 2)
    diffusers.DDIMPipeline(foldable_unet(), diffusers.DDIMScheduler()).save_pretrained(folder := tmp_path / "model")
    names = {f"unet.{name}" for name in folded_layers(dqc.load(folder, "fp8").unet)}
    (candidate,) = dqc.compare(folder, ["fp8"], seeds=2, steps=2, out=tmp_path / "report").candidates
    errors = {layer.name: layer.relative_l2 for layer in candidate.layers if layer.method == "folded"}
    assert errors.keys() == names != set()
    assert 0 < max(errors.values()) < 0.005
    dqc.tune(folder, "fp8", seeds=2, steps=2, min_psnr=candidate.psnr.mean + 3, out=tmp_path / "tuned.yaml")
    recipe = dqc.Recipe.of(tmp_path / "tuned.yaml")
    assert recipe.overrides
    assert {row.full_name for row in folded_rows(dqc.plan_of(dqc.load(folder, recipe)))} == names
