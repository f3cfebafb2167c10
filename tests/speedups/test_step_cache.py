import copy
import gc
import inspect
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from accelerate import hooks
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import dqc
from dqc.models.scheduler_probe import stochastic_sampler
from dqc.speedups.step_cache.predictor import Predictor
from dqc.speedups.step_cache.schedule import computed_steps
from dqc.tools.demo import TOY_PROMPTS
from tests.support import pipelines
from tests.support.models import paint, relative_error, toy
from tests.support.sdxl import run_sdxl, sdxl


def cached(pipe_or_model, schedule=0.5):
    dqc.quantize(pipe_or_model, {"method": "none", "step_cache": schedule})
    return pipe_or_model


def calls_of(layer):
    calls = []
    layer.register_forward_pre_hook(lambda *unused: calls.append(1))
    return calls


def live_predictors():
    gc.collect()
    return sum(type(thing) is Predictor for thing in gc.get_objects())


@pytest.fixture(scope="module")
def exact():
    return toy(dtype="float32")


@pytest.fixture
def pipe():
    return cached(toy(dtype="float32"))


@given(st.floats(0.001, 0.999), st.integers(1, 200))
def test_a_share_is_spread_evenly_from_the_first_step_to_near_the_last(share, total):
    steps = sorted(computed_steps(share, total))
    assert steps[0] == 0
    assert 0 <= total - 1 - steps[-1] <= (0 if share >= 0.5 else total // 10)
    assert abs(len(steps) - max(share * total, min(total, 2))) <= 0.5
    assert len({after - before for before, after in itertools.pairwise(steps)}) <= 2


def test_long_gaps_are_shortened_by_predicting_the_last_steps_too():
    assert sorted(computed_steps(5 / 28, 28)) == [0, 6, 12, 19, 25]
    pipe = toy(dtype="float32")
    expected, errors = paint(pipe, steps=28), []
    for schedule in (5 / 28, [0, 7, 14, 20, 27]):
        dqc.quantize(pipe, {"method": "none", "step_cache": schedule})
        errors.append(relative_error(paint(pipe, steps=28), expected))
    assert errors[0] < 0.8 * errors[1]


def test_on_a_trained_model_it_beats_fewer_steps(exact, pipe):
    def error(own, steps=28):
        return (paint(own, prompts, steps) - expected).flatten(1).norm(dim=1).log().mean().exp()

    prompts = list(TOY_PROMPTS)
    expected, calls = paint(exact, prompts, 28), calls_of(cached(pipe, 9 / 28).transformer.x_embedder)
    assert error(pipe) < 0.25 * error(exact, 9)
    assert len(calls) == 9


@pytest.mark.parametrize(
    "arguments",
    [
        {"negative_prompt": "a blue square", "true_cfg_scale": 2.0},
        {"image": Image.new("RGB", (64, 64)), "strength": 0.5},
    ],
    ids=["two calls a step", "image-to-image"],
)
def test_flux_pipelines_that_dqc_never_saw_keep_close(exact, pipe, arguments):
    kind = diffusers.FluxImg2ImgPipeline if "image" in arguments else diffusers.FluxPipeline
    calls = calls_of(pipe.transformer.x_embedder)
    actual, expected = (paint(kind(**own.components), steps=16, **arguments) for own in (pipe, exact))
    assert len(calls) == (4 if "image" in arguments else 16)
    assert 0 < relative_error(actual, expected) < 0.05


@pytest.mark.parametrize(
    ("scheduler", "arguments", "count"),
    [
        ("EulerDiscreteScheduler", {"denoising_end": 0.5}, 4),
        ("DDIMScheduler", {"denoising_end": 0.5}, 4),
        ("HeunDiscreteScheduler", {}, 12),
        ("KDPM2DiscreteScheduler", {}, 12),
        ("PNDMScheduler", {}, 7),
        ("DPMSolverMultistepScheduler", {}, 6),
    ],
)
def test_an_output_that_is_linear_in_time_is_predicted_under_any_scheduler(scheduler, arguments, count):
    pipe, calls = sdxl(scheduler), []

    def linear(sample, timestep, encoder_hidden_states, **unused):
        calls.append(timestep)
        return ((1 + timestep / 1000) * encoder_hidden_states[:, :4, :1, None].expand_as(sample),)

    pipe.unet.forward = linear
    expected = run_sdxl(pipe, 12, **arguments)
    calls.clear()
    actual = run_sdxl(
        cached(pipe, {"steps": [0, 2, 4, -1] if arguments else 0.5, "predict": "output", "slope": 1}), 12, **arguments
    )
    assert len(calls) == count
    assert calls[-1] in pipe.scheduler.timesteps[pipe.num_timesteps - (1 if arguments else 3) : pipe.num_timesteps]
    assert relative_error(actual, expected) < 0.02


def test_two_denoisers_of_a_video_each_predict_from_their_own_past():
    parts = pipelines.video().components
    parts["transformer_2"] = type(parts["transformer"]).from_config(parts["transformer"].config)
    pipe = diffusers.WanPipeline(**parts, boundary_ratio=0.55)

    def film():
        size = {"height": 16, "width": 16, "num_frames": 5, "max_sequence_length": 8}
        seed = torch.Generator().manual_seed(0)
        return pipe("a", "b", num_inference_steps=12, generator=seed, output_type="latent", **size)[0]

    expected = film()
    cached(pipe, [0, 2, 4, 7, 9, 11])
    first, second = (calls_of(model.patch_embedding) for model in (pipe.transformer, pipe.transformer_2))
    assert relative_error(film(), expected) < 0.1
    assert (len(first), len(second)) == (6, 8)  # Steps 0, 2 and 4; then 6, which has no past, 7, 9 and 11.


def test_a_callback_that_changes_the_prompt_or_the_batch_makes_it_compute():
    pipe = cached(sdxl(), [0, 1, -1])
    calls = calls_of(pipe.unet.conv_in)

    def change(pipe, step, timestep, tensors):
        if step == 4:
            pipe._guidance_scale = 1.0
            return {name: tensor[-1:] for name, tensor in tensors.items()}
        return {"prompt_embeds": tensors["prompt_embeds"] + (step == 2)}

    names = ["prompt_embeds", "add_text_embeds", "add_time_ids"]
    run_sdxl(pipe, 8, callback_on_step_end=change, callback_on_step_end_tensor_inputs=names)
    assert len(calls) == 5


class Curves(nn.Module):
    """Several outputs, each linear in time."""

    def __init__(self, extra=None):
        super().__init__()
        self.extra, self.calls = extra, 0

    def forward(self, sample, timestep):
        self.calls += 1
        return {"video": sample * timestep, "audio": [sample[:1].half() - timestep], "extra": self.extra}


def own_loop(model, sample, indices=range(6)):
    for index in indices:
        with dqc.denoising_step(index, 6):
            output = model(sample, float(index))
        yield copy.deepcopy(output)
        output["video"].zero_()


def test_a_loop_of_ones_own_predicts_every_output_and_forgets_an_abandoned_run():
    model = cached(Curves(), [0, 1, -1])
    list(own_loop(model, torch.full((3,), 9.0), range(3)))
    torch.testing.assert_close(list(own_loop(model, torch.ones(3))), list(own_loop(Curves(), torch.ones(3))))
    assert model.calls == 2 + 3


def test_a_call_that_another_library_put_back_is_watched_again(monkeypatch):
    toy({"method": "none", "step_cache": 0.5})
    monkeypatch.setattr(diffusers.FluxPipeline, "__call__", inspect.unwrap(diffusers.FluxPipeline.__call__))
    pipe, calls = toy({"method": "none", "step_cache": 0.5}), []
    pipe.transformer.proj_out.register_forward_hook(lambda *unused: calls.append(1))
    paint(pipe, steps=4)
    assert len(calls) == 2


def test_no_state_survives_a_request_or_an_error(pipe):
    def fail(pipe, step, timestep, tensors):
        assert live_predictors() == 1
        raise MemoryError

    expected = paint(pipe, steps=6)
    with pytest.raises(MemoryError) as kept_with_its_traceback:
        paint(pipe, "a blue square", steps=6, callback_on_step_end=fail)
    assert (live_predictors(), kept_with_its_traceback.type) == (0, MemoryError)
    assert torch.equal(paint(pipe, steps=6), expected)


def test_threads_that_share_a_model_get_what_they_get_alone(pipe):
    jobs = [("a red circle", 6), ("a blue square", 9)]
    expected, together = [paint(pipe, *job) for job in jobs], threading.Barrier(2, timeout=60)

    def meet(pipe, step, timestep, tensors):
        if step < 6:
            together.wait()
        return {}

    def request(job):
        own = copy.copy(pipe)
        vars(own).update(
            {name: copy.deepcopy(getattr(pipe, name)) for name in ("scheduler", "tokenizer", "tokenizer_2")}
        )
        return paint(own, *job, callback_on_step_end=meet)

    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(request, jobs), expected))


def test_it_survives_copies_pickles_and_the_removal_of_earlier_hooks(exact, pipe):
    expected, hooked = paint(pipe, steps=6), copy.deepcopy(exact.transformer)
    hooks.remove_hook_from_module(cached(hooks.add_hook_to_module(hooked, hooks.ModelHook())))
    twins = copy.deepcopy(pipe.transformer), pickle.loads(pickle.dumps(pipe.transformer)), hooked
    pipe.transformer.proj_out.weight.zero_()
    for twin in twins:
        assert inspect.signature(twin.forward) == inspect.signature(exact.transformer.forward)
        assert torch.equal(paint(diffusers.FluxPipeline(**pipe.components | {"transformer": twin}), steps=6), expected)
    pipe.transformer = cached(hooked, "none")
    assert torch.equal(paint(pipe, steps=6), paint(exact, steps=6))


def test_what_cannot_work_is_refused_or_said(pipe, caplog):
    dqc.warm_up(cached(pipe, [0, 7]), [{"height": 64, "width": 64}], max_sequence_length=16)
    with pytest.raises(dqc.DqcError, match="lists step 7, but this run has 4"):
        paint(pipe, steps=4)
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    with pytest.raises(dqc.DqcError, match="disable_cache"):
        paint(pipe, steps=8)
    with pytest.raises(dqc.DqcError, match="DDIMScheduler adds new noise"):
        run_sdxl(cached(sdxl("DDIMScheduler")), 4, eta=1.0)
    with pytest.raises(dqc.DqcError, match="cannot predict the object"):
        list(own_loop(cached(Curves(object())), torch.ones(1)))
    with pytest.raises(dqc.DqcError, match="has no steps"):
        dqc.quantize(toy(), {"method": "none", "components": {"vae": {"method": "none", "step_cache": 0.5}}})
    model = cached(Curves())
    for _ in range(3):
        model(torch.ones(1), 0.0)
    assert (model.calls, "computes every step" in caplog.text) == (3, True)
    for index in range(10):
        with dqc.denoising_step(index, 10):
            model(torch.ones(index + 1), 0.0)
    assert "computes calls that it should predict" in caplog.text


def test_the_schedulers_that_are_refused_are_those_that_draw_noise():
    def stepped(scheduler, seed):
        scheduler = copy.deepcopy(scheduler)
        scheduler.set_timesteps(4)
        sample, first = torch.ones(1, 3, 4, 4), scheduler.timesteps[0]
        torch.manual_seed(seed)
        for timestep in (first, scheduler.timesteps[1]):
            sample = scheduler.step(sample / 10, timestep, sample)[0]
        return sample

    kinds = [getattr(diffusers, name) for name in dir(diffusers) if name.endswith("Scheduler")]
    variants = [
        diffusers.DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++"),
        diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True),
    ]
    tried = 0
    for given_one in (*kinds, *variants):
        try:
            scheduler = given_one() if isinstance(given_one, type) else given_one
            draws_noise = not torch.allclose(stepped(scheduler, 0), stepped(scheduler, 1), 0, 0, equal_nan=True)
        except Exception:  # It needs another library, or other arguments.
            continue
        tried += 1
        assert draws_noise == bool(stochastic_sampler(scheduler, {})), type(scheduler).__name__
    assert tried > 25


class Autoregressive(nn.Module):
    """It returns the KV cache that it is given, in the manner that the test names."""

    def __init__(self, returned):
        super().__init__()
        self.returned, self.calls = returned, 0

    def forward(self, sample, timestep, kv_cache):
        self.calls += 1
        return self.returned(sample * timestep, kv_cache)


def denoise_with_caches(model):
    """Each step has a KV cache of its own, so a stale one would show."""
    for index in range(6):
        kv_cache = {0: torch.full((1000,), float(index))}
        with dqc.denoising_step(index, 6, sigmas=range(7)):
            output = model(torch.ones(2), float(index), kv_cache)
        yield index, kv_cache, output


@pytest.mark.parametrize("container", [lambda given: given, dict], ids=["the same", "a new one"])
def test_a_kv_cache_is_handed_back_and_never_copied(container):
    model = cached(Autoregressive(lambda sample, given: (sample, container(given))), [0, 1, -1])
    for index, kv_cache, (sample, returned) in denoise_with_caches(model):
        assert sample.tolist() == [index, index]
        assert returned[0] is kv_cache[0]
    assert model.calls == 3


def test_a_call_that_only_fills_a_kv_cache_is_computed_and_a_new_cache_is_not_predicted():
    model = cached(Autoregressive(lambda sample, given: (None, given)), [0, 1, -1])
    list(denoise_with_caches(model))
    assert model.calls == 6
    model = cached(Autoregressive(lambda sample, given: {"sample": sample, "kv_cache": [given[0] + 1]}), [0, 1, -1])
    with pytest.raises(dqc.DqcError, match="cannot predict the list"):
        list(denoise_with_caches(model))
