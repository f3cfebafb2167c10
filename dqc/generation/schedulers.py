"""The scheduler that `--scheduler NAME:shift=5` means, with the noise levels that the model was trained for."""

from __future__ import annotations

import inspect
from typing import Any

from dqc.checkpoint.source import Source
from dqc.errors import DqcError, first_line, suggest
from dqc.io.documents import typed_value
from dqc.models.tuned_for import shift_key

# Its class and its config.
Scheduler = tuple[Any, dict[str, Any]]
# They belong to the model rather than to the sampler, so none may be lost on the way to another class.
OF_THE_MODEL = ("use_dynamic_shifting", "shift_terminal", "invert_sigmas", "rescale_betas_zero_snr")


def scheduler_of_source(source: Source) -> Scheduler | None:
    kind = source.accessories.get("scheduler")
    return kind and (kind, source.scheduler_config())


def scheduler_of_pipeline(pipe: Any) -> Scheduler | None:
    if (scheduler := getattr(pipe, "scheduler", None)) is None:
        return None
    config = dict(scheduler.config)
    if getattr(scheduler, "_shift", config.get("shift")) != config.get("shift"):  # `set_shift` leaves the config.
        defaults = [key for key in config.get("_use_default_values", ()) if key != "shift"]
        config |= {"shift": scheduler._shift, "_use_default_values": defaults}
    return type(scheduler), config


def named_scheduler(original: Scheduler | None, text: str) -> Scheduler:
    if original is None:
        raise DqcError("This pipeline has no scheduler to replace. Leave --scheduler out.")
    name, _, listed = (part.strip() for part in text.partition(":"))
    scheduler_class = _class_named(name) if name else original[0]
    parameters, settings = _parameters(scheduler_class), _settings(listed, scheduler_class)
    # As in `from_config`, a default of one class does not replace that of another.
    kept = original[1].keys() - set(original[1].get("_use_default_values", ()))
    config = {key: value for key, value in original[1].items() if key in kept}
    config |= _flow_settings(original, scheduler_class) | settings
    if "flow_shift" in settings and not config.get("use_flow_sigmas"):
        raise DqcError("This is not a flow model, so a shift would change nothing. Leave it out of --scheduler.")
    for key in OF_THE_MODEL:
        if config.get(key) and key not in parameters:
            raise DqcError(
                f"The model's scheduler has {key}, which {scheduler_class.__name__} lacks. "
                f"Name another scheduler, or do without it: {scheduler_class.__name__}:{key}=false."
            )
    config = {key: value for key, value in config.items() if key in parameters}
    try:
        scheduler_class.from_config(config)
    except Exception as error:  # Each class checks its settings in its own way.
        raise DqcError(f"--scheduler {text} cannot be built ({first_line(error)}). Change its settings.") from error
    return scheduler_class, config


def _class_named(name: str) -> Any:
    import diffusers

    known = {known.lower(): known for known in dir(diffusers) if known.endswith("Scheduler")}
    if name.lower() not in known:
        raise DqcError(f"diffusers has no scheduler {name!r}.{suggest(name, known.values())}")
    return getattr(diffusers, known[name.lower()])


def _parameters(scheduler_class: Any) -> set[str]:
    return set(inspect.signature(scheduler_class.__init__).parameters) - {"self"}


def _settings(listed: str, scheduler_class: Any) -> dict[str, Any]:
    """The shift may go by either of its names."""
    settings: dict[str, Any] = {}
    parameters, shift = _parameters(scheduler_class), shift_key(scheduler_class)
    for item in filter(str.strip, listed.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        key = shift if shift and key in ("shift", "flow_shift") else key
        if not equals or key in settings:
            raise DqcError(f"The scheduler's settings cannot be {listed!r}. Write each once, as in shift=2.5,key=true.")
        if key not in (*parameters, *OF_THE_MODEL):
            raise DqcError(f"{scheduler_class.__name__} has no setting {key!r}.{suggest(key, parameters)}")
        settings[key] = typed_value(value)
    if shift not in settings:
        return settings
    if type(settings[shift]) not in (int, float) or not 0 < settings[shift] < float("inf"):
        raise DqcError(f"The scheduler's shift cannot be {settings[shift]!r}. Write a number above 0.")
    return {"use_dynamic_shifting": False} | settings  # Or the picture's size would decide the shift.


def _flow_settings(original: Scheduler, scheduler_class: Any) -> dict[str, Any]:
    """diffusers' solvers say that a model is a flow, and how it is shifted, in other words than its flow schedulers."""
    (original_class, config), name = original, scheduler_class.__name__
    old_key, new_key = shift_key(original_class), shift_key(scheduler_class)
    if old_key != "shift" and not (old_key and config.get("use_flow_sigmas")):
        if new_key == "shift" and "beta_start" in _parameters(original_class):
            raise DqcError(f"{name} is for flow models, and this is not one. Name another scheduler.")
        return {}
    shift = config.get(old_key, inspect.signature(original_class.__init__).parameters[old_key].default)
    if new_key is None and (shift != 1 or "beta_start" in _parameters(scheduler_class)):
        raise DqcError(
            f"This is a flow model with a shift of {shift:g}, which {name} cannot follow. "
            "Name one that can, such as FlowMatchEulerDiscreteScheduler or UniPCMultistepScheduler."
        )
    if new_key == "flow_shift":
        return {new_key: shift, "use_flow_sigmas": True, "prediction_type": "flow_prediction"}
    return {new_key: shift} if new_key else {}
