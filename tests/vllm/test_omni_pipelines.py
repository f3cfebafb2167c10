"""Omni's whole pipelines, with each speed-up, against diffusers' with the same recipe."""

import shutil
from types import SimpleNamespace

import pytest
import torch

import dqc
import tests.support.vllm_on_cpu  # noqa: F401
from dqc.backends.attention.sparse_kernels import SparseReference
from dqc.io.text import json_text, read_json_object
from dqc.layers import quant_layers, step_policy
from dqc.loading.file_to_file import quantize_files
from dqc.speedups import states_of
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from tests.support import whole_pipelines
from tests.support.models import relative_error
from tests.support.omni_pipelines import Worker, omnis_wan_scheduler, qwen_image, short_attention_is_sparse

pytestmark = pytest.mark.usefixtures("omni")
STEPS = {"num_inference_steps": 6, "max_sequence_length": 48}
# Each has 256 tokens of picture, and is guided.
SETTINGS = {
    "FLUX.1": STEPS | {"height": 128, "width": 128, "true_cfg_scale": 2.0},
    "Qwen-Image": STEPS | {"height": 256, "width": 256, "true_cfg_scale": 2.0},
    "Wan 2.2": STEPS | {"height": 256, "width": 128, "num_frames": 5, "guidance_scale": 2.0},
}
SMALL = STEPS | {"height": 64, "width": 64}
CACHE = {"method": "none", "step_cache": 0.5}
# A speed-up -> a recipe without it, and the keys that add it.
SPEEDUPS = {
    "step cache": ("none", {"step_cache": 0.5}),
    "wide steps": ("mxfp4", {"wide_steps": [0, 1, 2, 3, -1]}),
    "sparse attention": ("none", {"sparse_attention": {"share": 0.25, "exact_steps": 2}}),
    "fast decoder": ("none", {"components": {"vae": "int8"}}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    qwen_image().save_pretrained(folder / "qwen")
    whole_pipelines.wan_2_2().save_pretrained(folder / "wan")
    return {"FLUX.1": TOY_FLUX, "Qwen-Image": folder / "qwen", "Wan 2.2": folder / "wan"}


@pytest.fixture
def sparse_calls(monkeypatch):
    """A last bit can tip the choice of blocks. So Omni's calls must equal diffusers', and get their results."""
    calls, attend = SimpleNamespace(recorded=[], is_replaying=False), SparseReference.attend

    def record_or_replay(kernel, operands, sparsity):
        arguments = [*operands[:3], sparsity.is_picture, sparsity.share, operands.scale]
        if not calls.is_replaying:
            calls.recorded.append((arguments, attend(kernel, operands, sparsity)))
            return calls.recorded[-1][1].clone()
        expected, result = calls.recorded.pop(0)
        torch.testing.assert_close(arguments, expected, atol=1e-3, rtol=1e-3)
        return result

    short_attention_is_sparse(monkeypatch)
    monkeypatch.setattr(SparseReference, "attend", record_or_replay)
    return calls


def made_by_diffusers(folder, recipe, scheduler=None, **settings):
    pipeline = dqc.load(folder, recipe, dtype="float32")
    if "num_frames" in settings:
        pipeline.scheduler = scheduler or omnis_wan_scheduler()
    generator = torch.Generator().manual_seed(0)
    (pixels,) = pipeline(prompt=TOY_PROMPTS[0], generator=generator, output_type="pt", return_dict=False, **settings)
    return 2 * (pixels.transpose(1, 2) if "num_frames" in settings else pixels) - 1


def checkpoint(source, recipe, folder):
    quantize_files(source, dqc.Recipe.of(recipe), folder / "checkpoint", dtype="float32")
    return folder / "checkpoint"


def cases():
    """CI takes each speed-up and each family once."""
    sampled = [("FLUX.1", "wide steps", False), ("Wan 2.2", "step cache", True)]
    sampled += [("Qwen-Image", "sparse attention", False), ("FLUX.1", "fast decoder", True)]
    every = [(family, speedup, is_stored) for family in SETTINGS for speedup in SPEEDUPS for is_stored in (False, True)]
    return [pytest.param(*case, marks=[] if case in sampled else pytest.mark.sweep) for case in every]


@pytest.mark.parametrize(("family", "speedup", "is_stored"), cases())
def test_a_speedup_changes_the_picture_as_in_diffusers(family, speedup, is_stored, folders, sparse_calls, tmp_path):
    (method, keys), source = SPEEDUPS[speedup], folders[family]
    settings = SETTINGS[family] | {"negative_prompt": "blurred"}
    if speedup != "sparse attention":
        settings |= {"height": 32, "width": 32}
    without = {"method": method}
    if family == "Qwen-Image" and method != "none":
        without["ignore"] = ["*.img_mod.1"]  # Omni offers a recipe all layers but these.
    unchanged = made_by_diffusers(source, without, **settings)
    expected = made_by_diffusers(source, without | keys, **settings)
    assert bool(sparse_calls.recorded) == (speedup == "sparse attention")
    sparse_calls.is_replaying = True
    worker = Worker(checkpoint(source, without | keys, tmp_path)) if is_stored else Worker(source, without | keys)
    served = worker.make(TOY_PROMPTS[:1], **settings).clamp(-1, 1)
    assert relative_error(served, expected) < 0.2 * relative_error(unchanged, expected)
    assert not sparse_calls.recorded


def test_a_request_gets_the_same_picture_in_a_batch_and_after_one_that_was_refused():
    from vllm_omni.errors import OmniClientError

    worker = Worker(TOY_FLUX, {"method": "none", "step_cache": [0, 2, 5]})
    alone = worker.make(TOY_PROMPTS[:1], **SMALL)
    with pytest.raises(OmniClientError, match="lists step 5, but this run has 3 steps"):
        worker.make(TOY_PROMPTS[:1], **SMALL | {"num_inference_steps": 3})
    torch.testing.assert_close(worker.make(TOY_PROMPTS[:2], **SMALL)[:1], alone, atol=1e-3, rtol=0)


def test_the_cache_follows_a_solver_that_a_request_chooses(folders):
    """Wan's Euler scheduler shares no class with diffusers'."""
    from vllm_omni.diffusion.models.wan2_2.scheduling_wan_euler import WanEulerScheduler

    settings = SETTINGS["Wan 2.2"] | {"height": 32, "width": 32, "negative_prompt": "blurred"}
    expected = made_by_diffusers(folders["Wan 2.2"], CACHE, WanEulerScheduler(), **settings)
    served = Worker(folders["Wan 2.2"], CACHE).make(TOY_PROMPTS[:1], extra_args={"sample_solver": "euler"}, **settings)
    assert relative_error(served.clamp(-1, 1), expected) < 1e-4


def test_the_warm_up_meets_both_widths_whatever_the_listed_steps():
    from vllm_omni.diffusion.request import DUMMY_DIFFUSION_REQUEST_ID

    worker, widths = Worker(TOY_FLUX, {"method": "int8", "wide_steps": [5], "step_cache": [0, 5, 9]}), []
    worker.pipeline.transformer.x_embedder.register_forward_hook(lambda *call: widths.append(step_policy.current.wide))
    worker.make(TOY_PROMPTS[:1], request_id=DUMMY_DIFFUSION_REQUEST_ID, **SMALL | {"num_inference_steps": 2})
    assert widths == [False, True]


def test_a_recipe_quantizes_no_text_encoder_and_its_ignore_reaches_the_decoder():
    kept = "decoder.mid_block.resnets.0.conv1"
    recipe = {"method": "int8", "components": {"vae": "int8"}, "ignore": [f"vae.{kept}", "*.proj_mlp"]}
    served, ours = Worker(TOY_FLUX, recipe).pipeline, dqc.load(TOY_FLUX, recipe)
    assert not quant_layers(served.text_encoder) | quant_layers(served.text_encoder_2)
    assert quant_layers(served.vae).keys() == quant_layers(ours.vae).keys()
    assert states_of(served.vae) == states_of(ours.vae)
    assert kept not in quant_layers(served.vae)


def test_a_decoder_that_was_saved_in_another_dtype_runs_in_that(tmp_path):
    quantize_files(TOY_FLUX, dqc.Recipe.of({"method": "none", "components": {"vae": "int8"}}), tmp_path / "out")
    worker = Worker(tmp_path / "out")
    assert quant_layers(worker.pipeline.vae)
    assert worker.make(TOY_PROMPTS[:1], **SMALL).dtype == torch.bfloat16


def test_layers_that_omni_does_not_offer_a_recipe_are_named(folders, caplog):
    Worker(folders["Qwen-Image"], "int8")
    assert "keeps 2 layers of the transformer unquantized, such as transformer_blocks.0.img_mod.1" in caplog.text


def test_a_recipe_changes_a_checkpoints_speedups_and_not_its_weights(tmp_path):
    model = checkpoint(TOY_FLUX, {"method": "int8", "step_cache": 0.5}, tmp_path)
    served = Worker(model, {"method": "none", "step_cache": 0.25}).pipeline.transformer
    assert states_of(served) == {"step_cache": 0.25}
    assert quant_layers(served)
    with pytest.raises(dqc.DqcError, match="quantized this model already"):
        Worker(model, "fp8")


def test_each_of_wans_denoisers_keeps_its_own_speedups(folders, tmp_path):
    recipe = {"method": "int8", "components": {"transformer_2": {"method": "int8", "step_cache": 0.5}}}
    served = Worker(checkpoint(folders["Wan 2.2"], recipe, tmp_path)).pipeline
    assert not states_of(served.transformer)
    assert states_of(served.transformer_2) == {"step_cache": 0.5}


def test_a_config_for_each_component_takes_speedups_too(folders):
    served = Worker(
        folders["Wan 2.2"], quantization_config={"transformer": {"method": "dqc", "recipe": CACHE}}
    ).pipeline
    assert states_of(served.transformer) == {"step_cache": 0.5}


def test_omnis_kernels_for_wans_decoder_give_way(folders, monkeypatch):
    """Omni installs them on a GPU only."""
    from vllm_omni.diffusion.distributed.autoencoders import wan_vae_fastpath

    def install(pipeline, options):
        assert wan_vae_fastpath.install_wan_vae_fastpath(pipeline.vae).installed

    monkeypatch.setattr("vllm_omni.diffusion.registry._apply_wan_vae_fastpath_if_enabled", install)
    assert wan_vae_fastpath.is_installed(Worker(folders["Wan 2.2"], CACHE).pipeline.vae)
    served = Worker(folders["Wan 2.2"], {"method": "none", "components": {"vae": "int8"}}).pipeline
    assert not any("forward" in vars(module) for module in served.vae.decoder.modules())


@pytest.mark.parametrize(
    ("family", "recipe", "flags", "message"),
    [
        ("FLUX.1", CACHE, {"cache_backend": "tea_cache"}, "beside --cache-backend"),
        ("Qwen-Image", {"method": "int8", "wide_steps": [0]}, {"step_execution": True}, "Leave --step-execution"),
        ("Wan 2.2", CACHE, {"parallel_config": {"pipeline_parallel_size": 2}}, "last stage"),
        ("Wan 2.2", {"method": "int8", "ignore": ["transformer.blocks.0.*"]}, {}, "tells the denoisers apart"),
        ("Wan 2.2", {"method": "none", "sparse_attention": 0.25, "ignore": ["*.attn1"]}, {}, "does not reach"),
        ("Wan 2.2", {"method": "none", "components": {"text_encoder": "int8"}}, {}, "serve its checkpoint"),
        ("Wan 2.2", {"method": "none", "components": {"vqgan": "int8"}}, {}, "has no vqgan"),
        ("Wan 2.2", None, {"quantization_config": {"transformer_2": {"method": "dqc", "recipe": CACHE}}}, "Move it"),
        ("Wan 2.2", {"method": "none", "fuse_convolutions": True}, {}, "is for autoencoders"),
    ],
)
def test_what_cannot_be_applied_is_refused_at_start_up(family, recipe, flags, message, folders):
    with pytest.raises(dqc.DqcError, match=message):
        Worker(folders[family], recipe, **flags)


@pytest.mark.parametrize(
    ("family", "file", "change", "message"),
    [
        ("Wan 2.2", "model_index.json", {"_class_name": "WanDMDPipeline"}, "steps dqc cannot follow"),
        ("Qwen-Image", "scheduler/scheduler_config.json", {"stochastic_sampling": True}, "adds new noise"),
    ],
)
def test_a_loop_that_the_cache_cannot_serve_is_refused_at_start_up(family, file, change, message, folders, tmp_path):
    folder = shutil.copytree(folders[family], tmp_path / "model")
    (folder / file).write_text(json_text(read_json_object(folder / file) | change))
    with pytest.raises(dqc.DqcError, match=message):
        Worker(folder, CACHE)
