"""SGLang's whole FLUX pipeline, built as its workers build it, on the trained toy."""

import diffusers
import pytest
import torch

import dqc
from dqc.models.scheduler_probe import sampler_of
from tests.support import sglang_on_cpu as host
from tests.support.loras import write_lora
from tests.support.models import paint, relative_error, toy

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("sglang")]
# With quantized activations, the last bit of a text encoder's output would grow over the steps.
WEIGHT_ONLY = {"method": "mxfp4", "activations": "none"}
CACHED = WEIGHT_ONLY | {"step_cache": [0, 1, 3, 5]}


def served(folder, recipe, **flags):
    dqc.Recipe.of(recipe).save(folder / "recipe.yaml")
    return host.toy_pipeline(quantization=f"dqc:{folder / 'recipe.yaml'}", **flags)


def painted(recipe):
    return paint(toy(recipe, dtype="float32"), steps=8)


@pytest.mark.parametrize(
    ("recipe", "without"),
    [
        (WEIGHT_ONLY | {"ignore": ["transformer.transformer_blocks.0.*"]}, None),
        (CACHED, WEIGHT_ONLY),
        (WEIGHT_ONLY | {"step_cache": {"steps": [0, 2, 5, 7], "predict": "x0"}}, WEIGHT_ONLY),
        ({"method": "mxfp4", "wide_steps": [0, 1, 2, 3, 4, 5, -2]}, WEIGHT_ONLY),
    ],
)
def test_the_picture_is_diffusers_from_a_recipe_and_from_a_checkpoint(recipe, without, tmp_path):
    dqc.save(toy(recipe, dtype="float32"), tmp_path / "out")
    expected = painted(recipe)
    effect = relative_error(expected, painted(without))
    for pipeline in (served(tmp_path, recipe), host.toy_pipeline(tmp_path / "out")):
        host.picture(pipeline, steps=2, is_warmup=True)
        host.picture(pipeline, prompt="a blue square")
        assert relative_error(host.picture(pipeline), expected) < 0.01 * effect


def test_the_step_cache_reads_sglangs_scheduler_for_wan_as_it_does_diffusers():
    from sglang.multimodal_gen.runtime.models.schedulers import scheduling_flow_unipc_multistep as unipc

    theirs = unipc.FlowUniPCMultistepScheduler(shift=3.0)
    theirs.set_timesteps(8, device="cpu")
    plain = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    plain.set_timesteps(8)
    sampler, expected = sampler_of(theirs, range(8)), sampler_of(plain, range(8))
    assert sampler.is_flow
    torch.testing.assert_close(sampler.weights, expected.weights, atol=5e-3, rtol=0)


def test_without_dqc_the_plugin_changes_nothing():
    assert relative_error(host.picture(host.toy_pipeline()), painted(None)) < 1e-3


def test_sglangs_lora_works_on_quantized_layers(tmp_path):
    lora, ours = write_lora(tmp_path, seed=1), toy(WEIGHT_ONLY, dtype="float32")
    plain = paint(ours, steps=8)
    ours.load_lora_weights(lora)
    expected = paint(ours, steps=8)
    with torch.compiler.set_stance("force_eager"):
        result = host.picture(served(tmp_path, WEIGHT_ONLY, lora_path=str(lora)))
    assert relative_error(result, expected) < 0.05 * relative_error(plain, expected)


def test_the_step_cache_refuses_a_second_cache_and_a_loop_that_it_cannot_follow(tmp_path, monkeypatch):
    from sglang.multimodal_gen.runtime.pipelines.flux import FluxPipeline
    from sglang.multimodal_gen.runtime.pipelines_core.stages import DmdDenoisingStage

    with pytest.raises(dqc.DqcError, match="beside enable_teacache"):
        host.picture(served(tmp_path, CACHED), enable_teacache=True)

    def distilled_loop(pipeline, server_args):
        pipeline.add_stage(DmdDenoisingStage(pipeline.modules["transformer"], pipeline.modules["scheduler"]))

    monkeypatch.setattr(FluxPipeline, "create_pipeline_stages", distilled_loop)
    served(tmp_path, WEIGHT_ONLY)
    with pytest.raises(dqc.DqcError, match="loop of its own"):
        served(tmp_path, CACHED)
    monkeypatch.setenv("SGLANG_CACHE_DIT_ENABLED", "1")
    with pytest.raises(dqc.DqcError, match="beside SGLANG_CACHE_DIT_ENABLED"):
        served(tmp_path, CACHED)


@pytest.mark.parametrize("component", ["text_encoder_2", "vae"])
def test_no_other_component_is_read_as_if_it_were_unquantized(component, tmp_path):
    dqc.save(toy({"method": "int8", "components": {component: "int8"}}), tmp_path / "out")
    with pytest.raises(dqc.DqcError, match=f"--component-paths.{component}"):
        host.toy_pipeline(tmp_path / "out")
    assert host.toy_pipeline(tmp_path / "out", component_paths={component: str(host.TOY_FLUX / component)})


def test_a_pipeline_that_ignores_the_flag_is_refused():
    parsed = host.arguments(quantization="dqc:int8", backend="diffusers")
    with pytest.raises(dqc.DqcError, match="without asking dqc"):
        host.pipelines_core.build_pipeline(parsed)


def test_an_update_of_the_weights_is_refused_before_it_changes_any():
    from sglang.multimodal_gen.runtime.post_training.weights_updater import WeightsUpdater

    pipeline = host.toy_pipeline(quantization="dqc:int8")
    bias, updater = pipeline.modules["transformer"].x_embedder.bias, WeightsUpdater(pipeline)
    bias.zero_()
    from_tensor = updater.update_weights_from_tensor([("x_embedder.bias", torch.ones_like(bias))])
    for is_done, message in (updater.update_weights_from_disk(str(host.TOY_FLUX)), from_tensor):
        assert not is_done
        assert "that dqc loaded" in message
    assert not bias.any()
    assert updater.update_weights_from_disk(str(host.TOY_FLUX), target_modules=["vae"])[0]
