"""The parsers of recipes and prompts, on seeded mutations and on input past each limit, under a cap."""

import json
import logging
import random
import resource
import signal
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from dqc import DqcError, Recipe
from dqc.generation.prompts import read_prompt_rows
from tests.generation.test_prompts import FILES
from tests.planning.test_recipe import FULL, MISTAKES, YAML

pytestmark = [pytest.mark.sweep, pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")]
CAP_BYTES, CAP_SECONDS = 100_000_000, 8
PIECES = (
    *"\"',;:|\t\n\r[]{}*&!%@`#?-~\0\ufeff\x85",
    *("<<: ", "&a ", "*a", "!!set ", "!!binary ", "!!omap ", "2001-13-45", ".inf", "1e999", "0x", "null", "? "),
    *("```\n", "sep=", "Total", "image", "seed", "prompt", "~x/", "\\ud800", "\\u0000", "9" * 5000),
    *("tuned_for: ", "loras: ", "step_cache: ", "wide_steps: ", "calibration: ", "arguments: ", "{1: 2}"),
)
TUNED = "tuned_for: {steps: 4, loras: [{file: a, sha256: b, scale: 1}]}\ncalibration: {arguments: {a: 1}}\n"
RECIPES = [("r.json", json.dumps(FULL)), ("r.yaml", YAML + TUNED)] * 20
RECIPES += [("r.yaml", text) for text in MISTAKES if len(text) < 200]
PROMPTS = [*FILES.items(), ("pictures.json", json.dumps({"prompts": ["a"], "image": ["a.png"], "negative": "b"}))]


class TooLong(BaseException):
    pass


@contextmanager
def capped():
    """On the CPU time, and on the memory beyond what the process has."""

    def stop(*unused):
        raise TooLong

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGVTALRM, stop)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + CAP_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, CAP_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def read_recipe(path):
    recipe = Recipe.of(path)
    assert Recipe.of(recipe.to_dict()).to_dict() == recipe.to_dict()
    recipe.to_yaml()


def mutated(text, draws):
    for _ in range(draws.randint(1, 3)):
        start = draws.randrange(len(text) + 1)
        end = start + draws.choice((0, 0, 1, 4, 12))
        text = text[:start] + draws.choice((draws.choice(PIECES), text[start:end] * 3, "")) + text[end:]
    return text


@pytest.mark.parametrize(("read", "seeds"), [(read_recipe, RECIPES), (read_prompt_rows, PROMPTS)], ids=range(2))
def test_a_mutated_file_is_read_or_refused(read, seeds, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    draws = random.Random(0)
    for _ in range(5000):
        name, text = draws.choice(seeds)
        (tmp_path / name).write_text(text := mutated(text, draws))
        try:
            with capped(), suppress(DqcError):
                read(tmp_path / name)
        except Exception as error:
            raise AssertionError(f"{name}: {text!r:.600}") from error


def filled(piece, start="", end="", size=15_900_000):
    return lambda: start + piece * (size // len(piece)) + end


PAST_A_LIMIT = {
    "lines.txt": filled("a\n"),
    "prompts.txt": filled("a" * 35 + "\n"),
    "line.txt": filled("a "),
    "columns.csv": filled(",", "prompt"),
    "rows.csv": filled("ab,cd\n", "prompt,n\n", size=2_900_000),
    "long-rows.csv": filled("a" * 100 + ",cd\n", "prompt,n\n"),
    "lists.json": filled("[],", "[", "[]]"),
    "objects.json": filled('{"prompt":"ab","x":"cd"},', "[", "{}]", 6_000_000),
    "negative.json": filled('"a",', '{"negative": "' + "b " * 9000 + '", "prompts": [', '"a"]}', 300_000),
    "lines.jsonl": filled('"' + "a" * 33 + '"\n'),
    "values.yaml": filled("a,", "method: fp8\nignore: [", "]", 255_000),
    "number.yaml": filled("1:", "low_rank: ", "1", 255_000),
    "deep.yaml": filled("[", size=255_000),
    "components.yaml": lambda: (
        "components:\n a: &a {method: fp8, wide_steps: {first: 9999}}\n"
        + "".join(f" a{number}: *a\n" for number in range(4000))
    ),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_under_the_cap(name, tmp_path):
    (tmp_path / name).write_text(PAST_A_LIMIT[name]())
    with pytest.raises(DqcError), capped():
        (read_recipe if name.endswith(".yaml") else read_prompt_rows)(tmp_path / name)
