from types import SimpleNamespace

import diffusers
import pytest
import torch

from dqc import DqcError
from dqc.generation.schedulers import named_scheduler, scheduler_of_pipeline

EULER, UNIPC = diffusers.FlowMatchEulerDiscreteScheduler, diffusers.UniPCMultistepScheduler
FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


def named(original, text):
    scheduler_class, config = named_scheduler(scheduler_of_pipeline(SimpleNamespace(scheduler=original)), text)
    return scheduler_class.from_config(config)


def with_shift_set(shift):
    scheduler = EULER()
    scheduler.set_shift(shift)
    return scheduler


@pytest.mark.parametrize(
    ("original", "text", "expected"),
    [
        (UNIPC(flow_shift=3.0, **FLOW), EULER.__name__, EULER(shift=3.0)),
        (EULER(shift=3.0), UNIPC.__name__, UNIPC(flow_shift=3.0, **FLOW)),
        (with_shift_set(7.0), UNIPC.__name__, UNIPC(flow_shift=7.0, **FLOW)),
        (UNIPC(flow_shift=3.0, **FLOW), f"{EULER.__name__}:shift=5", EULER(shift=5.0)),
        (UNIPC(**FLOW), f"{UNIPC.__name__}: shift=5, solver_order=3", UNIPC(flow_shift=5.0, solver_order=3, **FLOW)),
        (EULER(use_dynamic_shifting=True), ":shift=2.5", EULER(shift=2.5)),
        (diffusers.DDPMScheduler(beta_end=0.012), UNIPC.__name__, UNIPC(beta_end=0.012)),
    ],
)
def test_a_named_scheduler_has_the_models_noise_levels(original, text, expected):
    scheduler = named(original, text)
    for each in (scheduler, expected):
        each.set_timesteps(4)
    assert type(scheduler) is type(expected)
    assert torch.equal(scheduler.sigmas, expected.sigmas)
    assert scheduler.config.get("prediction_type") == expected.config.get("prediction_type")


@pytest.mark.parametrize(
    ("original", "text", "message"),
    [
        (EULER(shift=3.0), "DDIMScheduler", "cannot follow"),
        (diffusers.DDPMScheduler(), EULER.__name__, "is for flow models"),
        (EULER(use_dynamic_shifting=True), "FlowMatchHeunDiscreteScheduler", "use_dynamic_shifting=false"),
        (EULER(), ":shift=2,5", "Write each once"),
        (EULER(), ":shift=high", "a number above 0"),
        (EULER(), ":shfit=2", "Did you mean 'shift'"),
        (diffusers.DDPMScheduler(), f"{UNIPC.__name__}:shift=5", "is not a flow model"),
    ],
)
def test_what_would_be_lost_or_ignored_is_refused(original, text, message):
    with pytest.raises(DqcError, match=message):
        named(original, text)
