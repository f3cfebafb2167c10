"""Refuse SGLang's live updates of a model that dqc loaded."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from dqc.integrations.sglang.steps import is_served

# Whether it worked, and a message.
Outcome = tuple[bool, str]


def update_weights(original: Callable[..., Outcome], updater: Any, *args: Any, **kwargs: Any) -> Outcome:
    """SGLang would write the unquantized tensors, skip or fail at the others, and leave a mix of two models."""
    modules = updater.pipeline.modules
    targets = inspect.signature(original).bind(updater, *args, **kwargs).arguments.get("target_modules") or modules
    if served := [name for name in targets if is_served(modules.get(name))]:
        return False, f"SGLang cannot update the {served[0]} that dqc loaded. Start the server with the new weights."
    return original(updater, *args, **kwargs)
