"""Whatever a reader is given, it returns a result or raises a DqcError."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dqc
from dqc.checkpoint import manifest
from dqc.generation.prompts import read_prompts
from dqc.loading.file_to_file import quantize_files
from tests.support.models import flux

PARTS = [
    *dqc.Recipe.model_fields,
    "prompt",
    "fp8",
    "first",
    "!!binary",
    "!!set",
    "2001-13-45",
    ".inf",
    "<<",
    "&a",
    "*a",
]
TEXTS = st.lists(st.sampled_from([*PARTS, *': \n\t-[]{},;"?|0', ": ", "\n  ", "\ufeff"]), max_size=25).map("".join)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 0, 1, 3, 2.5, 1 << 70, "", "fp32", "e2m1", "dqc", "modelopt", "../x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "method"]), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


def how_many(examples):
    return pytest.mark.parametrize("examples", [examples, pytest.param(10 * examples, marks=pytest.mark.sweep)])


READERS = [(dqc.Recipe.of, suffix) for suffix in (".yaml", ".json")]
READERS += [(read_prompts, suffix) for suffix in (".txt", ".csv", ".json", ".jsonl")]
# Between them, a whole file for each reader.
OPENINGS = [b"", b"method: fp8\n", b'{"method": "fp8"}', b"prompt,x\na cat,1\n", b'["a cat"]', b'"a cat"\n']


@how_many(200)
def test_recipes_and_prompts(folder, examples):
    accepted, refused = set(), set()

    @settings(max_examples=examples)
    @given(st.just(b"") | TEXTS.map(str.encode) | st.binary(max_size=30), st.sampled_from(OPENINGS))
    def check(content, opening):
        for reader, suffix in READERS:
            (path := folder / f"file{suffix}").write_bytes(opening + content)
            try:
                assert reader(path)
                accepted.add((reader, suffix))
            except dqc.DqcError:
                refused.add((reader, suffix))

    check()
    assert accepted == set(READERS)
    assert refused == set(READERS)


@pytest.fixture(scope="module")
def checkpoints(folder):
    flux(0, 1).save_pretrained(folder / "source")
    jobs = {"dqc": "nvfp4", "vllm-omni": "int8", "modelopt": "fp8", "compressed-tensors": "int8"}
    for layout, method in jobs.items():
        quantize_files(folder / "source", dqc.Recipe.of(method), folder / layout, layout=layout, shard_bytes=100_000)
    return [folder / layout for layout in jobs]


def mutate(document, data):
    """Replace or remove one value, at any depth."""
    key = data.draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
    if document[key] and isinstance(document[key], dict | list) and data.draw(st.integers(0, 4)):
        mutate(document[key], data)
    elif data.draw(st.booleans()):
        document[key] = data.draw(JSON)
    else:
        del document[key]


def damage(copy, data):
    path = data.draw(st.sampled_from([copy / "config.json"] * 4 + sorted(copy.iterdir())))
    if path.suffix == ".json":
        document = json.loads(path.read_text())
        mutate(
            {"quantization_config": document["quantization_config"]}
            if path.name == "config.json" and data.draw(st.booleans())
            else document,
            data,
        )
        path.write_text(json.dumps(document))
    else:
        raw = bytearray(path.read_bytes())
        raw[data.draw(st.integers(0, min(600, len(raw) - 1)))] = data.draw(st.sampled_from(b"\x00\xff019,U"))
        path.write_bytes(raw)


def plan_of(checkpoint):
    return dqc.plan_of(dqc.load(checkpoint, backend="reference"))


@how_many(100)
def test_checkpoints(folder, checkpoints, examples):
    expected, outcomes = {checkpoint: plan_of(checkpoint) for checkpoint in checkpoints}, set()

    @settings(max_examples=examples)
    @given(st.sampled_from(checkpoints), st.data())
    def check(checkpoint, data):
        shutil.rmtree(copy := folder / "copy", ignore_errors=True)
        damage(shutil.copytree(checkpoint, copy), data)
        with suppress(dqc.DqcError):
            manifest.verify(copy)
        try:
            plan = plan_of(copy)
        except dqc.DqcError:
            outcomes.add("refused")
            return
        outcomes.add("accepted")
        assert [(row.name, row.shape) for row in plan] == [(row.name, row.shape) for row in expected[checkpoint]]

    check()
    assert outcomes == {"accepted", "refused"}
