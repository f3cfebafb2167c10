"""A report scores the pipeline that the user would run."""

import functools

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import dqc
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX, TOY_PROMPTS
from tests.support import pipelines
from tests.support.cli import TOY_FLAGS, dqc_command
from tests.support.loras import write_lora
from tests.support.models import QUICK, paint, toy

pytestmark = pytest.mark.usefixtures("without_lpips")
PROMPT = TOY_PROMPTS[0]


def shown(folder, path):
    return np.asarray(Image.open(folder / path))


def painted(pipe, **options):
    return (paint(pipe, PROMPT, **options)[0].permute(1, 2, 0).float() * 255).round().byte().numpy()


def with_additions(pipe, lora):
    pipe.load_lora_weights(lora)
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))
    pipe.scheduler.set_shift(5.0)
    return pipe


@pytest.mark.slow
def test_a_live_pipeline_keeps_its_cache_adapters_and_scheduler_and_stays_as_it_was(tmp_path):
    lora = write_lora(tmp_path, 1)
    live, served = (with_additions(toy(recipe, dtype="float32"), lora) for recipe in (None, "int8"))
    modules, scheduler = list(live.transformer.modules()), live.scheduler
    options = {"steps": 4, "arguments": TOY_ARGUMENTS, "probes": 1, "out": tmp_path / "report"}
    report = dqc.compare(live, {"recipe": "int8", "live": served}, [PROMPT], **options)
    by_recipe, given = (candidate.samples[0] for candidate in report.candidates)
    assert np.array_equal(shown(tmp_path / "report", by_recipe.reference_image), painted(live, steps=4))
    for sample in (by_recipe, given):
        assert np.array_equal(shown(tmp_path / "report", sample.image), painted(served, steps=4))
    assert (list(live.transformer.modules()), live.scheduler, report.dtype) == (modules, scheduler, "float32")
    assert report.candidates[0].layers


def test_a_live_candidate_keeps_its_own_dtype_and_scheduler():
    other = toy(dtype="float32")
    other.scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(other.scheduler.config, invert_sigmas=True)
    same, different = dqc.compare(TOY_FLUX, [toy(dtype="bfloat16"), other], [PROMPT], **QUICK).candidates
    assert (same.name, same.psnr.mean, other.transformer.dtype) == ("FluxPipeline", 100, torch.float32)
    assert (different.psnr.mean < 30, different.trajectory) == (True, None)


def test_a_checkpoint_takes_its_place_in_a_live_pipeline(tmp_path):
    quantize_files(TOY_FLUX / "transformer", dqc.Recipe.of("int8"), tmp_path / "int8")
    report = dqc.compare(toy(), ["int8", tmp_path / "int8"], [PROMPT], probes=0, **QUICK)
    assert report.candidates[0].psnr == report.candidates[1].psnr


def test_a_wrapped_forward_is_followed_into_the_copy_or_refused():
    pipe = toy()
    original, out_of_reach = pipe.transformer.forward, {"forward": pipe.transformer.forward}
    pipe.transformer.forward = lambda **keywords: original(**keywords)
    assert dqc.compare(pipe, "int8", [PROMPT], probes=0, **QUICK).candidates[0].psnr.mean < 100
    pipe.transformer.forward = lambda **keywords: out_of_reach["forward"](**keywords)
    with pytest.raises(dqc.DqcError, match="as a live candidate"):
        dqc.compare(pipe, "int8", [PROMPT], probes=0, **QUICK)


def test_each_component_can_have_its_own_dtype():
    dtype = {"vae": "float32", "default": "bfloat16"}
    report = dqc.compare(TOY_FLUX, [toy(dtype=dtype)], [PROMPT], dtype={"vae": "fp32"}, probes=0, **QUICK)
    assert (report.dtype, report.candidates[0].psnr.mean) == ("vae=float32,default=bfloat16", 100)


@pytest.mark.slow
def test_a_merged_lora_is_not_reported_as_quantization_error(tmp_path):
    lora = f"{write_lora(tmp_path, 1)}:0.8"
    quantize_files(TOY_FLUX, dqc.Recipe.of("int8"), tmp_path / "styled", lora=lora)
    dqc.save(toy("int8", lora=lora), tmp_path / "saved")
    candidates, options = ["int8", tmp_path / "styled", tmp_path / "saved"], {"probes": 0, **QUICK}
    alike = dqc.compare(TOY_FLUX, candidates, [PROMPT], lora=lora, **options)
    assert alike.warnings == []
    assert alike.candidates[0].psnr == alike.candidates[1].psnr
    for checkpoint in candidates[1:]:
        with pytest.raises(dqc.DqcError, match=r"at 0.8 merged, but the reference has no recorded LoRA.*--lora"):
            dqc.compare(TOY_FLUX, checkpoint, [PROMPT], **options)


@pytest.mark.slow
def test_a_checkpoint_runs_in_the_dtype_that_it_loads_in(tmp_path):
    overflowing = toy(dtype="float32")
    first = overflowing.vae.decoder.conv_in
    first.weight.mul_(6e4 / first.weight.abs().max())
    overflowing.to(torch.bfloat16).save_pretrained(tmp_path / "bf16")
    overflowing.to(torch.float16).save_pretrained(tmp_path / "fp16")
    overflowing.vae.save_pretrained(tmp_path / "vae")
    candidates = [tmp_path / "fp16", tmp_path / "vae"]
    report = dqc.compare(tmp_path / "bf16", candidates, [PROMPT], probes=0, **QUICK)
    assert [candidate.dtype for candidate in report.candidates] == ["float16", "vae=float16,default=bfloat16"]
    assert [candidate.failures for candidate in report.candidates] == [["1 of 1 outputs: NaN or Inf"]] * 2
    asked = dqc.compare(tmp_path / "bf16", candidates[0], [PROMPT], probes=0, dtype="bfloat16", **QUICK)
    assert asked.passed
    assert "scored in bfloat16, as asked" in asked.warnings[0]


def test_an_editing_pipeline_with_no_picture_names_the_flag():
    pipe = diffusers.QwenImageEditPlusPipeline(None, None, None, None, None, toy().transformer)
    rows = [{"prompt": "a", "image": Image.new("RGB", (64, 64))}, "b"]
    with pytest.raises(dqc.DqcError, match=r"needs the argument image\. Pass --image FILE, or give each prompt one"):
        dqc.compare(pipe, "int8", rows)


def test_each_prompt_gets_its_own_seed_and_pictures_and_no_second_image_is_lost(tmp_path, monkeypatch):
    pipelines.image_to_image().save_pretrained(tmp_path / "model")
    for name in ("red", "blue"):
        Image.new("RGB", (64, 64), name).save(tmp_path / f"{name}.png")
    (tmp_path / "p.csv").write_text("prompt,seed,image,negative_prompt\na,5,red.png,blur\na,5,blue.png,\nb,,,\n")
    calls, call = [], diffusers.FluxImg2ImgPipeline.__call__

    @functools.wraps(call)
    def spy(pipe, image, **keys):
        pictures = image if isinstance(image, list) else [image]
        colours = [picture.getpixel((0, 0)) for picture in pictures]
        calls.append((keys["prompt"], keys["generator"].initial_seed(), colours, keys.get("negative_prompt")))
        return call(pipe, image=pictures[0], **keys)

    monkeypatch.setattr(diffusers.FluxImg2ImgPipeline, "__call__", spy)
    images = "--image", tmp_path / "blue.png", "--image", tmp_path / "red.png"
    flags = "--prompts", tmp_path / "p.csv", *images, *TOY_FLAGS, "--probes", 0, "-o", tmp_path / "report"
    assert dqc_command("compare", tmp_path / "model", "none", *flags).exit_code == 0
    red, blue = (255, 0, 0), (0, 0, 255)
    assert calls[-3:] == [("a", 5, [red], "blur"), ("a", 5, [blue], None), ("b", 0, [blue, red], None)]
