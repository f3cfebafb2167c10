import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from PIL import Image

import dqc
from dqc.layers import QuantLinear, step_policy
from tests.support import pipelines
from tests.support.models import flux, paint, run_flux, toy
from tests.support.sdxl import run_sdxl, sdxl

POLICY = {"method": "mxfp4", "wide_steps": {"first": 1, "last": 2}}


def widths_seen(model):
    seen = []
    layer = next(layer for layer in model.modules() if isinstance(layer, QuantLinear) and layer.spec.wide_steps)
    layer.register_forward_pre_hook(lambda *unused: seen.append(step_policy.current.wide))
    return seen


def with_recipe(recipe):
    model = flux()
    dqc.quantize(model, recipe)
    return model


@pytest.mark.parametrize("wide", ["none", "mxfp8"])
def test_a_wide_step_is_the_wider_recipe_on_the_same_weights(wide):
    model = with_recipe({"method": "mxfp4", "wide_steps": [1, -1], "wide_activations": wide})
    usual, wider = (run_flux(with_recipe({"method": "mxfp4", "activations": own})) for own in ("mxfp4", wide))
    for index, expected in enumerate([usual, wider, usual, wider]):
        with dqc.denoising_step(index, 4):
            assert torch.equal(run_flux(model), expected)


def test_a_model_that_no_scheduler_drives_says_so(caplog):
    run_flux(with_recipe(POLICY))
    assert "dqc.denoising_step" in caplog.text


def test_a_class_of_ones_own_declares_its_steps():
    class Painter:
        scheduler, model = diffusers.FlowMatchEulerDiscreteScheduler(), with_recipe(POLICY)

        def __call__(self, count):
            self.scheduler.set_timesteps(count)
            for index, time in enumerate(self.scheduler.timesteps):
                with dqc.denoising_step(index, count):
                    output = run_flux(self.model)
                self.scheduler.step(output, time, output)

    seen = widths_seen(Painter.model)
    Painter()(5)
    Painter()(4)
    assert seen == [True, False, False, True, True, True, False, True, True]


def test_any_pipeline_is_followed_after_a_reload_and_a_new_scheduler(tmp_path):
    dqc.save(toy(POLICY), tmp_path / "out")
    pipe = dqc.load(tmp_path / "out")
    seen = widths_seen(pipe.transformer)
    paint(pipe, steps=5)
    paint(diffusers.FluxImg2ImgPipeline(**pipe.components), steps=10, strength=0.5, image=Image.new("RGB", (64, 64)))
    assert seen == [True, False, False, True, True] * 2

    pipe = pipelines.unconditional()
    dqc.quantize(pipe, POLICY)
    pipe.scheduler, seen = diffusers.DDIMScheduler(), widths_seen(pipe.unet)
    pipe(num_inference_steps=5)
    assert seen == [True, False, False, True, True]


@pytest.mark.oldest
@pytest.mark.slow
def test_compiled_requests_at_different_steps_neither_recompile_nor_leak():
    pipe = toy(POLICY, dtype="float32")
    del pipe.transformer.transformer_blocks[:]
    expected = {count: paint(pipe, steps=count) for count in (4, 6)}
    stats = dqc.compile_blocks(pipe, backend="eager")
    dqc.warm_up(pipe, [{"height": 64, "width": 64}], max_sequence_length=16)
    stats.forbid_recompiles = True
    # For four steps both requests are inside the model at once, and at the third only one of them is wide.
    together, calls = threading.Barrier(2, timeout=60), threading.local()

    def meet(*unused):
        calls.count = getattr(calls, "count", 0) + 1
        if calls.count <= 4:
            together.wait()

    def own_pipeline():
        stateful = {name: copy.deepcopy(getattr(pipe, name)) for name in ("scheduler", "tokenizer", "tokenizer_2")}
        return diffusers.FluxPipeline(**pipe.components | stateful)

    pipe.transformer.x_embedder.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        requests = [pool.submit(paint, own_pipeline(), steps=count) for count in expected]
    assert [request.exception() for request in requests] == [None, None]
    assert all(map(torch.equal, (request.result() for request in requests), expected.values()))


@pytest.mark.parametrize("name", ["EulerDiscreteScheduler", "DDIMScheduler", "UniPCMultistepScheduler"])
def test_first_and_last_are_among_the_steps_that_really_run(name):
    pipe = sdxl(name)
    dqc.quantize(pipe, {"method": "fp8", "include": ["*.mid_block.*.attn1.to_q"], "wide_steps": POLICY["wide_steps"]})
    seen = widths_seen(pipe.unet)
    latents = run_sdxl(pipe, 10, denoising_end=0.45)
    refiner = sdxl(name, pipe.unet, "StableDiffusionXLImg2ImgPipeline")
    run_sdxl(refiner, 10, image=latents, denoising_start=0.55)
    run_sdxl(refiner, 10, image=latents, denoising_start=0.15, denoising_end=0.65)
    five, four = [True, False, False, True, True], [True, False, True, True]
    assert seen == five + four + five


def test_a_second_order_step_is_one_step_and_a_pipeline_of_ones_own_is_followed():
    pipe = sdxl("HeunDiscreteScheduler")
    dqc.quantize(pipe, {"method": "fp8", "include": ["*.mid_block.*.attn1.to_q"], "wide_steps": [0, -1]})
    seen = widths_seen(pipe.unet)
    run_sdxl(pipe, 3)
    assert seen == [True, True, False, False, True]

    class Bare(diffusers.DiffusionPipeline):
        def __init__(self, transformer, scheduler):
            self.register_modules(transformer=transformer, scheduler=scheduler)

        def __call__(self):
            self.scheduler.set_timesteps(4)
            for timestep in self.scheduler.timesteps:
                output = run_flux(self.transformer)
                self.scheduler.step(output, timestep, output)

    seen = widths_seen(model := with_recipe(POLICY))
    Bare(model, diffusers.FlowMatchEulerDiscreteScheduler())()
    assert seen == [True, False, True, True]
