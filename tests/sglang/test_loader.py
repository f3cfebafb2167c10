import json
import logging
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

import dqc
from dqc.layers import quant_layers
from dqc.layers.folded import folded_layers
from dqc.speedups import SPEEDUPS
from dqc.tools.demo import TOY_FLUX
from tests.support import sglang_on_cpu as host
from tests.support.cli import python
from tests.support.families import FAMILIES
from tests.support.folding import folded_rows
from tests.support.models import CALIBRATION, EVERY_TECHNIQUE, RECIPES, relative_error, toy

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("sglang")]
TOY = TOY_FLUX / "transformer"


def flag(folder, recipe):
    dqc.Recipe.of(recipe).save(folder / "recipe.yaml")
    return f"dqc:{folder / 'recipe.yaml'}"


def assert_serves_as_dqc_loads(family, recipe, folder):
    original, config = host.saved(family, folder / "original"), host.FAMILIES[family][0]
    dqc.save(ours := dqc.load(original, recipe, dtype="float32"), folder / "checkpoint")
    expected, exact = host.output(family, ours), host.output(family, dqc.load(original, dtype="float32"))
    from_recipe = host.load(original, config, quantization=flag(folder, recipe))
    for model in (from_recipe, host.load(folder / "checkpoint", config)):
        assert relative_error(host.output(family, model), expected) < 0.02 * relative_error(expected, exact)
        assert len(quant_layers(model)) == len(quant_layers(ours))
        assert len(folded_layers(model)) == len(folded_layers(ours))
        assert sum(parameter.nbytes for parameter in model.parameters()) <= ours.get_memory_footprint()


@pytest.mark.parametrize("family", host.FAMILIES)
@pytest.mark.parametrize("method", ["int8", "nvfp4"])
def test_each_family_gives_dqcs_output_from_a_recipe_and_from_a_checkpoint(family, method, tmp_path):
    assert_serves_as_dqc_loads(family, method, tmp_path)


@pytest.mark.parametrize("name", [*RECIPES, "w4a8"])
def test_so_does_each_method(name, tmp_path):
    assert_serves_as_dqc_loads("FLUX.1", RECIPES.get(name, name), tmp_path)


def test_patterns_use_diffusers_names_where_sglang_has_others(tmp_path):
    recipe = {"method": "int8", "ignore": ["*.attn1.to_out.0"], "overrides": {"*.ffn.net.2": "mxfp4"}}
    assert_serves_as_dqc_loads("Wan", recipe, tmp_path)


def test_a_calibrated_checkpoint(tmp_path):
    recipe = {"method": "nvfp4", "static_activations": True, "calibration": CALIBRATION, **EVERY_TECHNIQUE}
    recipe["include"] = ["transformer_blocks.0.*"]
    dqc.save(ours := toy(recipe, dtype="float32"), tmp_path / "out")
    served = host.load(tmp_path / "out/transformer", quantization="dqc")
    assert relative_error(host.output("FLUX.1", served), host.output("FLUX.1", ours.transformer)) < 1e-5


@pytest.mark.parametrize("method", ["int8", "nvfp4"])
def test_z_images_fused_layers_hold_their_parts_in_order(method, tmp_path):
    from sglang.multimodal_gen.configs.pipeline_configs.zimage import ZImagePipelineConfig

    # SGLang's model has the published numbers of heads and blocks, whatever its config says.
    sizes = {"dim": 180, "n_heads": 30, "n_kv_heads": 30, "axes_dims": [2, 2, 2], "n_layers": 30, "n_refiner_layers": 2}
    diffusers.ZImageTransformer2DModel(**FAMILIES["Z-Image"].small | sizes).save_pretrained(tmp_path / "original")
    dqc.save(ours := dqc.load(tmp_path / "original", method), tmp_path / "out")
    x, parts = torch.randn(3, 180), ours.layers[1].feed_forward
    for folder, quantization in (("original", f"dqc:{method}"), ("out", None)):
        fused = host.load(tmp_path / folder, ZImagePipelineConfig, quantization=quantization).layers[1].feed_forward
        torch.testing.assert_close(fused.w13(x)[0], torch.cat([parts.w1(x), parts.w3(x)], -1))
    unlike = flag(tmp_path, {"method": method, "ignore": "*.w3"})
    with pytest.raises(dqc.DqcError, match="w3 is unquantized, but the server fuses them"):
        host.load(tmp_path / "original", ZImagePipelineConfig, quantization=unlike)


def test_on_two_ranks_the_error_is_no_worse(tmp_path):
    def run(rank):
        return python("-m", "tests.support.sglang_ranks", tmp_path, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")

    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(run, "01"))
    for run in runs:
        assert run.returncode == 0, run.stderr[-3000:]
        results = [json.loads(line[7:]) for line in run.stdout.splitlines() if line.startswith("RESULT")]
        assert len(results) == 12
        for _, name, is_checkpoint, gathers, error, dqcs_error, difference in results:
            assert error < 1.1 * dqcs_error
            assert gathers == (is_checkpoint and name == "uneven")
            if is_checkpoint and name == "weight-only":
                assert difference < 1e-5


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        (None, {"quantization": "dqc"}, "needs a recipe"),
        (None, {"quantization": "dqc:int9"}, "Did you mean 'int8'"),
        ({"method": "int8", "ignore": "*.to_z"}, {}, "to_z"),
        ({"method": "mxfp4", "gptq": True}, {}, "cannot calibrate"),
        ({"method": "int8", "components": {"text_encoder_2": "int8"}}, {}, "cannot apply `components`"),
        ("int8", {"quantization_ignored_layers": ["to_q"]}, "under `ignore`"),
        ("int8", {"transformer_weights_path": str(TOY)}, "--transformer-path"),
    ],
)
def test_what_cannot_work_is_refused_as_it_loads(recipe, flags, message, tmp_path):
    with pytest.raises(dqc.DqcError, match=message):
        host.load(TOY, **({"quantization": flag(tmp_path, recipe)} if recipe else {}) | flags)


@pytest.mark.parametrize("key", [key for key in SPEEDUPS if key != "step_cache" and SPEEDUPS[key].trials(8, None, {})])
def test_other_speedups_are_refused_from_a_recipe_and_from_a_checkpoint(key, tmp_path):
    recipe = {"method": "int8", key: SPEEDUPS[key].trials(8, None, {})[0]}
    dqc.save(dqc.load(TOY, recipe), tmp_path / "out")
    for folder, quantization in ((TOY, flag(tmp_path, recipe)), (tmp_path / "out", None)):
        with pytest.raises(dqc.DqcError, match=f"cannot run {key}"):
            host.load(folder, quantization=quantization)
    dqc.Recipe.of({"method": "none", key: "none"}).save(tmp_path / "off.yaml")
    assert quant_layers(host.load(tmp_path / "out", quantization=f"dqc:{tmp_path / 'off.yaml'}"))


def test_a_checkpoint_is_neither_quantized_again_nor_read_when_damaged(tmp_path):
    dqc.save(dqc.load(TOY, "int8"), tmp_path / "out")
    for quantization, message in (("dqc:fp8", "already quantized"), ("fp8", "quantized this model already")):
        with pytest.raises(dqc.DqcError, match=message):
            host.load(tmp_path / "out", quantization=quantization)
    weights = tmp_path / "out" / diffusers.utils.SAFETENSORS_WEIGHTS_NAME
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(dqc.DqcError, match=weights.name):
        host.load(tmp_path / "out")


def test_a_model_that_rearranges_its_weights_is_refused(monkeypatch):
    target = "sglang.multimodal_gen.runtime.models.dits.flux.FluxTransformer2DModel.preprocess_loaded_state_dict"
    monkeypatch.setattr(target, staticmethod(iter), raising=False)
    with pytest.raises(dqc.DqcError, match="rearranges"):
        host.load(TOY, quantization="dqc:int8")


def test_a_fold_is_guarded_and_where_it_has_no_place_a_recipe_does_without(tmp_path, monkeypatch, caplog):
    family, config = "Qwen-Image", host.FAMILIES["Qwen-Image"][0]
    dqc.save(ours := dqc.load(original := host.saved(family, tmp_path / "original"), "nvfp4"), tmp_path / "out")
    assert folded_rows(dqc.plan_of(ours))
    served = host.load(tmp_path / "out", config)
    served.time_text_embed.timestep_embedder.linear_2.weight.normal_()
    with pytest.raises(dqc.DqcError, match="time embedder has changed"):
        host.output(family, served)

    monkeypatch.setattr("dqc.integrations.sglang.folded._has_whole_rows", lambda layer: False)
    with pytest.raises(dqc.DqcError, match="fold_modulation: false"):
        host.load(tmp_path / "out", config)
    monkeypatch.setattr(logging.getLogger("dqc"), "handlers", [caplog.handler])  # SGLang clears the root's.
    served = host.load(original, config, quantization="dqc:nvfp4")
    assert "no place for folded modulation" in caplog.text
    unfolded = dqc.load(original, {"method": "nvfp4", "fold_modulation": False})
    assert relative_error(host.output(family, served), host.output(family, unfolded)) < 1e-5
