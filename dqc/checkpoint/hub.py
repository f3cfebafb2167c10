"""Ask the hub, wait while it is busy, and say truly why it failed."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

from dqc.errors import DqcError, RunError, first_line

logger = logging.getLogger(__name__)
T = TypeVar("T")

BUSY_STATUSES = (429, 500, 502, 503, 504)
FIRST_WAIT_SECONDS = 1.0
PATIENCE_SECONDS = 45.0


def ask(repository: str, request: Callable[[], T]) -> T:
    """The hub's client retries downloads, but not the calls that list a repository."""
    deadline, attempts = time.monotonic() + PATIENCE_SECONDS, count()
    while True:
        try:
            return request()
        except GatedRepoError as error:
            raise DqcError(
                f"{repository} is gated. Accept its licence at huggingface.co/{repository}, then run `hf auth login`."
            ) from error
        except RevisionNotFoundError as error:
            raise DqcError(f"{repository} has no such revision ({first_line(error)}). Check its spelling.") from error
        except Exception as error:  # The client raises its own errors, its HTTP library's, and OSError.
            if (response := _busy_response(error)) is None:
                raise DqcError(
                    f"{repository} is not a folder here, and could not be fetched from the hub ({first_line(error)}). "
                    "Check the spelling, your login and the network; offline, it must be in the hub's cache already."
                ) from error
            asked = response.headers.get("Retry-After", "")
            wait = max(FIRST_WAIT_SECONDS * 2 ** next(attempts), float(asked) if asked.isdecimal() else 0)
            if time.monotonic() + wait > deadline:
                cause = "is limiting your requests" if response.status_code == 429 else "is overloaded or down"
                raise RunError(
                    f"The hub {cause} (HTTP {response.status_code}), so {repository} could not be fetched. Try again "
                    "later, or use what is in the cache with --offline (local_files_only=True)."
                ) from error
            logger.warning("The hub is busy (HTTP %d). Trying again in %.0f s.", response.status_code, wait)
            time.sleep(wait)


def _busy_response(error: BaseException | None) -> Any:
    """The client often wraps the HTTP error in one that speaks of the cache."""
    while error is not None:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in BUSY_STATUSES:
            return response
        error = error.__cause__
    return None
