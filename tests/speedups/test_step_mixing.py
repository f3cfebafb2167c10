"""The step cache's mathematics, against real schedulers and denoisers whose answers are known."""

import copy

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dqc
from dqc.models.sampler import Sampler
from dqc.models.scheduler_probe import sampler_of
from dqc.speedups.step_cache.history import repeats_a_latent
from dqc.speedups.step_cache.mixing import KEPT, Rule, mixes
from dqc.speedups.step_cache.schedule import EVEN, Spacing, computed_steps
from tests.support.models import relative_error
from tests.support.samplers import SCHEDULERS, Denoiser, gaussian_x0, sample

OTHERS = {
    "Heun": diffusers.HeunDiscreteScheduler,
    "KDPM2": diffusers.KDPM2DiscreteScheduler,
    "PNDM": lambda: diffusers.PNDMScheduler(skip_prk_steps=True),
    "DEIS": diffusers.DEISMultistepScheduler,
    "DPM++ 2S": lambda: diffusers.DPMSolverSinglestepScheduler(lower_order_final=True),
    "EDM": diffusers.EDMEulerScheduler,
    "v-prediction": lambda: diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False),
    "Karras": lambda: diffusers.DPMSolverMultistepScheduler(use_karras_sigmas=True),
    "inverted flow": lambda: diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True),
}


def cached(model, setting):
    dqc.quantize(model, {"method": "none", "step_cache": setting})
    return model


@pytest.mark.parametrize("name", [*SCHEDULERS, *OTHERS])
def test_the_weights_are_what_a_scheduler_does_though_it_is_probed_in_the_middle_of_a_loop(name):
    scheduler = (SCHEDULERS | OTHERS)[name]()
    scheduler.set_timesteps(6)
    count, latent = len(scheduler.timesteps), torch.zeros(1, 2, 3, 3)
    outputs = torch.randn(count, 1, 2, 3, 3, generator=torch.Generator().manual_seed(0))
    for place, timestep in enumerate(scheduler.timesteps):
        if place == 3:
            sampler = sampler_of(scheduler, range(count))
        latent = scheduler.step(outputs[place], timestep, latent)[0]
    summed = torch.tensordot(torch.tensor(sampler.weights[-1]).float(), outputs, 1)
    assert relative_error(summed, -latent if name == "inverted flow" else latent) < 1e-3
    assert (sampler.sigmas is None) == (name in ("EDM", "v-prediction"))
    assert sampler.is_flow == ("flow" in name)
    if name in SCHEDULERS and name != "DDIM":
        np.testing.assert_allclose(sampler.sigmas, scheduler.sigmas[:-1], rtol=2e-3, atol=1e-3)


def test_a_scheduler_that_cannot_be_probed_is_taken_for_euler():
    class NeedsMore:
        timesteps = (9.0, 5.0, 3.0)

        def step(self, output, timestep, sample, stage): ...

    assert sampler_of(NeedsMore(), range(3)).weights[-1].tolist() == [-4, -2, -2]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_it_is_closer_than_fewer_steps_under_every_sampler(name):
    exact = Denoiser(gaussian_x0)
    expected = sample(exact, name, 28)
    for count in (5, 14):
        model = cached(Denoiser(gaussian_x0), count / 28)
        assert relative_error(sample(model, name, 28), expected) < relative_error(sample(exact, name, count), expected)
        assert model.calls == count


@given(st.sets(st.integers(1, 19)), st.sampled_from(["x0", "output"]), st.booleans(), st.integers(0, 18))
def test_a_mix_is_a_mean_of_a_few_past_outputs(later, predict, is_guided, first):
    computed = first, *sorted(step for step in later if step > first)
    rows = mixes(Sampler.euler(np.linspace(1, 0, 21) ** 0.7), computed, Rule(predict, None, is_guided))
    np.testing.assert_allclose(rows[first:].sum(1), 1, atol=1e-6)
    for step in range(first, 20):
        count = sum(place <= step for place in computed)
        assert not rows[step, count:].any()
        assert not rows[step, : max(count - KEPT, 0)].any()


@pytest.mark.parametrize("name", ["UniPC", "Heun", "PNDM"])
def test_with_no_step_skipped_nothing_is_mixed(name):
    scheduler = (SCHEDULERS | OTHERS)[name]()
    scheduler.set_timesteps(6)
    places = range(len(scheduler.timesteps))
    rows = mixes(sampler_of(scheduler, places), tuple(places), Rule())
    np.testing.assert_allclose(rows, np.eye(len(places)), atol=1e-9)


def test_x0_that_moves_steadily_is_followed_once_two_steps_have_shown_its_pace():
    sigmas = np.linspace(1, 0, 13) ** 0.5
    latent, outputs = 1.0, []
    for step in range(12):
        outputs.append((latent - 0.1 * step) / sigmas[step])
        latent += (sigmas[step + 1] - sigmas[step]) * outputs[-1]
    computed = 0, 1, 5, 8
    rows = mixes(Sampler.euler(sigmas), computed, Rule("x0", 1.0))
    np.testing.assert_allclose(rows @ np.take(outputs, computed), outputs, atol=1e-9)


@pytest.mark.parametrize("name", ["Euler, flow", "UniPC, flow"])
def test_the_corrector_takes_out_what_was_wrongly_predicted(name):
    """With no slope, every skipped step is wrong, but a line is interpolated exactly afterwards."""
    scheduler = SCHEDULERS[name]()
    scheduler.set_timesteps(16)
    sampler, computed = sampler_of(scheduler, range(16)), (0, 5, 10, 15)
    handed = mixes(sampler, computed, Rule("output", 0.0)) @ sampler.times[list(computed)]
    assert handed[4] == sampler.times[0]
    assert sampler.weights[-1] @ handed == pytest.approx(sampler.weights[-1] @ sampler.times)


def test_guidance_in_one_batch_and_in_two_calls_give_the_same():
    def loop(is_batched):
        model, sigmas = cached(Shifted(), 0.25), torch.linspace(1, 0, 21)
        latent, shifts = torch.randn(1, 32, generator=torch.Generator().manual_seed(0)), torch.tensor([[0.0], [1.0]])
        for index in range(20):
            with dqc.denoising_step(index, 20, sigmas=sigmas):
                calls = [(latent.repeat(2, 1), shifts)] if is_batched else [(latent, shift) for shift in shifts]
                plain, prompted = torch.cat([model(*call) for call in calls])
            latent = latent + (sigmas[index + 1] - sigmas[index]) * plain.lerp(prompted, 4)
        return latent

    class Shifted(torch.nn.Module):
        def forward(self, sample, shift):
            return (sample + shift).sin()

    torch.testing.assert_close(loop(is_batched=True), loop(is_batched=False))


def test_a_batch_of_different_latents_is_not_taken_for_guidance():
    first, second = torch.randn(2, 4, 8, 8)
    assert not repeats_a_latent({"sample": torch.stack([first, second])})
    assert not repeats_a_latent({"encoder_hidden_states": torch.ones(2, 3), "hidden_states": first[None]})
    assert repeats_a_latent({"sample": torch.stack([first, second, first, second])})
    assert repeats_a_latent({"x": [first, first.clone()]})


@given(st.sets(st.integers(1, 27)), st.integers(1, 120))
def test_a_list_made_for_some_number_of_steps_keeps_its_share_of_any_other(later, total):
    listed = 0, *sorted(later)
    steps = computed_steps({"steps": listed, "of": 28}, total)
    assert steps == (listed if total == 28 else tuple(sorted(set(steps))))
    assert steps[0] == 0
    assert steps[-1] < total
    assert abs(len(steps) - len(listed) * total / 28) <= 2


@given(st.floats(0.001, 0.999), st.integers(1, 200))
def test_every_spacing_computes_as_many_steps(share, total):
    steps = computed_steps(share, total, Spacing(1.2, 0.47, 0.11))
    assert len(set(steps) & set(range(total))) == len(computed_steps(share, total, EVEN))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"Steps": "0,3,-1", "predict": " X0"}, {"steps": (0, 3, -1), "predict": "x0"}),
        ("{steps: 50%, slope: 0}", {"steps": 0.5, "slope": 0.0}),
        ({"steps": [0, 3], "of": 8}, {"steps": (0, 3), "of": 8}),
        ({"steps": 0.5, "predict": None}, 0.5),
        ({"steps": 1, "predict": "x0"}, None),
    ],
)
def test_keys_are_read_and_survive_a_file(given, meant, tmp_path):
    recipe = dqc.Recipe(method="none", step_cache=copy.deepcopy(given))
    recipe.save(tmp_path / "recipe.yaml")
    assert recipe.step_cache == meant
    assert dqc.Recipe.of(tmp_path / "recipe.yaml") == recipe


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"predict": "x0"}, "Add `steps`"),
        ({"step": 0.5}, "Did you mean 'steps'"),
        ({"steps": 0.5, "STEPS": 0.3}, "twice"),
        ({"steps": 0.5, "predict": "eps"}, "x0 or output"),
        ({"steps": 0.5, "slope": float("nan")}, "from 0 to 2"),
        ({"steps": 0.5, "of": 28}, "goes with a list"),
        ({"steps": [0, 28], "of": 28}, "`of` cannot be 28"),
        ({"steps": {"steps": 0.5}}, "Write the share"),
        ("{steps: [0, 1", "Write it as"),
    ],
)
def test_bad_keys_are_refused(given, message):
    with pytest.raises(dqc.DqcError, match=message):
        dqc.Recipe(method="none", step_cache=given)


def test_x0_is_refused_where_nothing_gives_the_noise_levels():
    def step(index):
        with dqc.denoising_step(index, 4):
            model(torch.ones(1))

    model = cached(torch.nn.Sequential(torch.nn.Identity()), {"steps": 0.5, "predict": "x0"})
    step(0)
    with pytest.raises(dqc.DqcError, match="cannot predict x0"):
        step(1)
