"""Loops that know nothing of diffusers, as hosts of requests; and requests beside updates of the weights."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import accumulate, islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dqc
from tests.support.models import paint, relative_error, toy

TOTAL = 12
SIGMAS = torch.linspace(1, 0, TOTAL + 1) ** 0.5


class Flow(nn.Module):
    """Its velocity curves in time, and differs between requests."""

    calls = 0

    def forward(self, latents, sigma):
        self.calls += 1
        return latents * sigma**2


def cached(model):
    dqc.quantize(model, {"method": "none", "step_cache": [0, 1, 4, 7, -1]})
    return model


def euler(model, start, **keys):
    latents = torch.full((4,), float(start))
    for index in range(TOTAL):
        with dqc.denoising_step(index, TOTAL, **keys):
            velocity = model(latents, SIGMAS[index])
        latents = latents + (SIGMAS[index + 1] - SIGMAS[index]) * velocity
        yield latents


def euler_by_calls(model, start, **keys):
    """As a server steps its requests: nothing but `keys` says whose step a call is."""

    def step(latents, index):
        with dqc.denoising_step(index, TOTAL, **keys):
            return latents + (SIGMAS[index + 1] - SIGMAS[index]) * model(latents, SIGMAS[index])

    return islice(accumulate(range(TOTAL), step, initial=torch.full((4,), float(start))), 1, None)


def last(loop):
    return list(loop)[-1]


def test_sigmas_bring_the_corrector_and_the_result_of_diffusers_own_loop():
    pipe, total = toy({"method": "none", "step_cache": 0.3}, dtype="float32"), 20
    text, pooled, text_ids = pipe.encode_prompt("a red circle", None, max_sequence_length=16)
    noise, ids = pipe.prepare_latents(1, 8, 64, 64, torch.float32, "cpu", torch.Generator().manual_seed(0))
    given = {"prompt_embeds": text, "pooled_prompt_embeds": pooled, "latents": noise, "height": 64, "width": 64}
    theirs = pipe(**given, num_inference_steps=total, output_type="latent").images
    sigmas = pipe.scheduler.sigmas

    def loop(**keys):
        latents = noise
        for index in range(total):
            with dqc.denoising_step(index, total, **keys):
                velocity = pipe.transformer(latents, text, pooled, sigmas[index, None], ids, text_ids).sample
            latents = latents + (sigmas[index + 1] - sigmas[index]) * velocity
        return latents

    corrected, uncorrected = loop(sigmas=sigmas), loop()
    assert relative_error(corrected, theirs) < 0.1 * relative_error(uncorrected, theirs)
    dqc.quantize(pipe, {"method": "none", "step_cache": "none"})
    assert relative_error(corrected, loop()) < 0.8 * relative_error(uncorrected, loop())


def take_turns(loops, order):
    results = {}
    for number in (*order, *list(range(len(loops))) * TOTAL):
        results[number] = next(loops[number], results.get(number))
    return [results[number] for number in range(len(loops))]


@given(st.lists(st.integers(0, 2), max_size=3 * TOTAL), st.booleans())
def test_generators_and_requests_take_turns_in_any_order_and_get_what_they_get_alone(order, are_generators):
    def loop(start):
        if are_generators:
            return euler(model, start, sigmas=SIGMAS)
        return euler_by_calls(model, start, sigmas=SIGMAS, request=dqc.Request())

    model, starts = cached(Flow()), (1, -50, 7)
    alone = [last(loop(start)) for start in starts]
    together = take_turns(list(map(loop, starts)), order)
    assert all(map(torch.equal, together, alone))
    assert model.calls == 2 * 3 * 5


@given(st.lists(st.integers(0, 2), max_size=3 * TOTAL))
def test_loops_without_requests_never_get_each_others_history(order):
    model, starts = cached(Flow()), (1, -500, 70_000)
    together = take_turns([euler_by_calls(model, start, sigmas=SIGMAS) for start in starts], order)
    for start, result in zip(starts, together, strict=True):
        assert relative_error(result, last(euler(Flow(), start))) < 0.1


def test_loops_that_cannot_be_told_apart_say_what_would_make_them_fast(caplog):
    model = cached(Flow())
    take_turns([euler_by_calls(model, 1), euler_by_calls(model, 2)], [])
    assert model.calls == 2 * TOTAL
    assert "dqc.Request()" in caplog.text


def test_tasks_of_one_event_loop_need_no_requests():
    async def serve(start):
        for latents in euler_by_calls(model, start):  # noqa: B007
            await asyncio.sleep(0)
        return latents

    async def both():
        return await asyncio.gather(serve(1), serve(2))

    model = cached(Flow())
    assert all(map(torch.equal, asyncio.run(both()), [last(euler(model, start)) for start in (1, 2)]))
    assert model.calls == 4 * 5


def test_each_output_is_predicted_along_its_own_sigmas():
    class TwoClocks(nn.Module):
        def forward(self, index):
            return 3 * SIGMAS[index], 5 * SIGMAS[index] ** 4

    model = cached(TwoClocks())
    for index in range(TOTAL):
        with dqc.denoising_step(index, TOTAL, sigmas=torch.stack([SIGMAS, SIGMAS**4])):
            torch.testing.assert_close(model(index), TwoClocks()(index))


def test_branches_of_guidance_keep_their_histories_in_any_order():
    model, request = cached(nn.Sequential(nn.Identity())), dqc.Request()
    for index in range(TOTAL):
        for branch in (1.0, -1.0)[:: (-1) ** index]:
            with dqc.denoising_step(index, TOTAL, request=request, branch=branch):
                assert model(torch.tensor(branch if index in (0, 1, 4, 7, 11) else 0.0)) == branch


def test_sigmas_of_another_length_are_refused():
    with pytest.raises(dqc.DqcError, match="give 13 levels"):
        last(euler(Flow(), 1, sigmas=SIGMAS[:-1]))


@pytest.fixture
def update():
    """A pipeline, and a function that changes its weights."""
    pipe = toy("int8", dtype="float32")
    weights = {"x_embedder.weight": 2 * pipe.transformer.x_embedder.weight}
    return pipe, lambda: dqc.update_weights(pipe.transformer, weights)


def test_an_update_waits_for_a_running_request(update):
    pipe, change = update
    expected, updates = paint(pipe, steps=3), []

    def midway(pipe, step, timestep, tensors):
        if step == 0:
            updates.append(pool.submit(change))
            assert wait(updates, timeout=0.3).not_done
        return {}

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(paint(pipe, steps=3, callback_on_step_end=midway), expected)
    updates[0].result()
    assert not torch.equal(paint(pipe, steps=3), expected)


def test_an_update_from_inside_a_request_is_refused(update):
    pipe, change = update
    with pytest.raises(dqc.DqcError, match="in the middle of a request"):
        paint(pipe, steps=2, callback_on_step_end=lambda *unused: change())


def test_a_loop_of_ones_own_holds_updates_off_or_else_notices_one(update):
    _, change = update
    with dqc.Request():
        (updater := threading.Thread(target=change)).start()
        updater.join(0.3)
        assert updater.is_alive()
    updater.join()
    next(loop := euler(Flow(), 1))
    change()
    with pytest.raises(dqc.DqcError, match="between two steps"):
        next(loop)
