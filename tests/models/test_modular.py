"""Whatever dqc does with a standard pipeline, it does with a modular one."""

import json

import diffusers
import pytest
import torch
from torch import nn

import dqc
from dqc.models.components import Kind, kind_of, models_of
from dqc.models.pipeline_info import PipelineInfo
from dqc.tools.demo import TOY_FLUX
from dqc.tools.runs.pipeline_copy import copy_sharing_weights
from tests.support import pipelines
from tests.support.cli import dqc_command
from tests.support.models import relative_error
from tests.support.simulated_card import simulated_card
from tests.support.whole_pipelines import H3_ARGUMENTS, H3_SOUND_RATE, h3, small_h3_allowed


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with small_h3_allowed():
        h3().save_pretrained(str(folder := tmp_path_factory.mktemp("h3")))
        yield folder


def clip(pipe, steps=2, **arguments):
    seed = torch.Generator().manual_seed(0)
    return pipe(prompt="a", generator=seed, num_inference_steps=steps, output_type="pt", **H3_ARGUMENTS, **arguments)


def test_a_denoiser_of_the_users_own_is_found_by_its_timestep():
    class Painter(nn.Module):
        def forward(self, latents, timestep): ...

    assert kind_of("painter", Painter()) is Kind.DENOISER
    assert kind_of("painter", torch.compile(Painter(), backend="eager")) is Kind.DENOISER
    assert kind_of("controlnet", Painter()) is Kind.OTHER


@pytest.mark.slow
def test_a_workflow_loads_saves_and_compares_only_what_it_needs(folder, without_lpips, tmp_path):
    assert dqc_command("quantize", folder, "-m", "int8", "--workflow", "t2va", "-o", tmp_path / "t2va").exit_code == 0
    dqc.save(pipe := dqc.load(tmp_path / "t2va"), tmp_path / "again")
    assert set(models_of(pipe)) == {"text_encoder", "transformer", "vae", "audio_vae"}
    assert not (tmp_path / "t2va/transformer_ref").exists()
    with pytest.raises(dqc.DqcError, match="lacks the transformer_ref that ref2va needs"):
        dqc.load(tmp_path / "again", workflow="ref2va")
    with pytest.raises(dqc.DqcError, match="--workflow t2va"):
        dqc.compare(folder, [tmp_path / "t2va"], arguments=H3_ARGUMENTS)
    sampling = {"prompts": ["a"], "steps": 2, "probes": 0, "arguments": H3_ARGUMENTS}
    assert dqc.compare(folder, [tmp_path / "again"], workflow="t2va", **sampling).passed
    with pytest.raises(dqc.DqcError, match="needs the argument references"):
        dqc.compare(folder, ["int8"], workflow="ref2va", **sampling)


def test_a_workflow_that_cannot_be_is_refused(folder):
    with pytest.raises(dqc.DqcError, match="Choose from: t2va, fl2va, ref2va"):
        dqc.load(folder, workflow="t2v")
    with pytest.raises(dqc.DqcError, match="is a single model"):
        dqc.load(folder, subfolder="transformer", workflow="t2va")
    with pytest.raises(dqc.DqcError, match="FluxPipeline has no workflows"):
        dqc.load(TOY_FLUX, workflow="text2image")


@pytest.mark.slow
@pytest.mark.parametrize("offload", ["model", "block"])
def test_offloading_gives_the_same_clip_with_less_on_the_card(folder, offload):
    expected, present = clip(dqc.load(folder)), set()

    def look(*unused):
        present.update(name for name, model in models_of(pipe).items() if next(model.parameters()).is_cuda)

    with simulated_card():
        pipe = dqc.load(folder, device="cuda", offload=offload)
        pipe.transformer.proj_out.register_forward_hook(look)
        actual = clip(pipe)
        assert all(relative_error(actual.get(name).cpu(), expected.get(name)) < 1e-5 for name in ("videos", "audio"))
    assert present - {"transformer"} == ({"audio_vae"} if offload == "block" else set())


def test_a_copy_shares_its_weights_despite_weight_norm_and_offloading(folder):
    with simulated_card():
        pipe = dqc.load(folder, workflow="t2va", device="cuda", offload="model")
        with torch.enable_grad():
            nn.utils.weight_norm(pipe.vae.quant_conv)
        twin = copy_sharing_weights(pipe)
    assert twin.transformer is not pipe.transformer
    assert twin.vae.quant_conv.weight_v.data_ptr() == pipe.vae.quant_conv.weight_v.data_ptr()
    assert twin.vae in twin.transformer._hf_hook.others


def test_warm_up_reaches_two_timesteps_and_survives_a_refused_batch(caplog):
    pipe, shapes = h3(), []
    pipe.transformer.register_forward_pre_hook(
        lambda model, args, kwargs: shapes.append(len(kwargs["timestep"])), with_kwargs=True
    )
    dqc.warm_up(pipe, [H3_ARGUMENTS])
    assert shapes == [1, 2]
    assert "warmed up for single prompts" in caplog.text
    assert PipelineInfo.of(pipe).rates(pipe, {}) == (24, H3_SOUND_RATE)


def test_warm_up_runs_a_batch_where_it_can():
    pipe, batches = pipelines.modular(), []
    pipe.transformer.x_embedder.register_forward_pre_hook(lambda layer, args: batches.append(len(args[0])))
    dqc.warm_up(pipe, [{"height": 32, "width": 32}], max_sequence_length=16)
    assert batches == [1, 1, 2, 2]


def test_sound_is_predicted_on_its_own_scheduler():
    def straight(scheduler):
        """A velocity that is linear in that scheduler's time, and so curved in the other's."""
        return lambda layer, args, output: torch.full_like(output, 4 * scheduler.timesteps[scheduler.step_index or 0])

    pipe, calls = h3(), []
    pipe.transformer.proj_out.register_forward_hook(straight(pipe.scheduler))
    pipe.transformer.audio_proj_out.register_forward_hook(straight(pipe.audio_scheduler))
    expected = clip(pipe, 9, output=["latents", "audio_latents"])
    dqc.quantize(pipe, {"method": "none", "step_cache": [0, 1, 4, -1]})
    pipe.transformer.proj_out.register_forward_hook(lambda *unused: calls.append(1))
    torch.testing.assert_close(clip(pipe, 9, output=list(expected)), expected, atol=1e-4, rtol=0)
    assert len(calls) == 4
    pipe.update_components(audio_scheduler=diffusers.MiniMaxH3Scheduler(stochastic_sampling=True))
    with pytest.raises(dqc.DqcError, match="adds new noise"):
        clip(pipe, 9)


@pytest.mark.slow
def test_a_live_one_is_calibrated_and_compared(folder, without_lpips):
    sampling = {"prompts": ["a", "b"], "steps": 2, "arguments": H3_ARGUMENTS}
    recipe = {"method": "int8", "smoothing": True, "calibration": sampling}
    report = dqc.compare(dqc.load(folder), [recipe], probes=0, **sampling | {"prompts": ["c"]})
    assert 30 < report.candidates[0].psnr.mean < 100
    assert 0 < report.candidates[0].sound_db.mean < 3


@pytest.mark.slow
def test_fit_counts_one_workflow_and_says_how_to_load_it(folder):
    size = "--height", 32, "--width", 32, "--arg", "num_frames=22"
    result = dqc_command("fit", folder, "--vram", "1GB", *size, "--workflow", "t2va", "--json")
    best = json.loads(result.stdout)["options"][0]
    assert "transformer_ref" not in best["components"]
    assert 'workflow="t2va"' in best["load"]
    assert "pass --workflow: t2va, fl2va, ref2va" in dqc_command("fit", folder, "--vram", "1GB", *size, "--json").stdout


@pytest.mark.slow
def test_a_report_names_a_quantized_denoiser_that_never_ran(folder, without_lpips):
    report = dqc.compare(folder, "int8", ["a"], steps=2, arguments=H3_ARGUMENTS, probes=0)
    assert [warning.partition(" is quantized but never ran")[0] for warning in report.warnings] == [
        "int8: transformer_ref"
    ]
