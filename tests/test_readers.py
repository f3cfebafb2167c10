"""Whatever a reader is given, it returns a result or raises a DqcError."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dqc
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


@settings(max_examples=400)
@given(TEXTS.map(str.encode) | st.binary(max_size=30), st.sampled_from([b"", b"method: fp8\n", b"prompt,x\n"]))
def test_recipes_and_prompts(folder, content, opening):
    for reader, suffixes in ((dqc.Recipe.of, (".yaml", ".json")), (read_prompts, (".txt", ".csv", ".json", ".jsonl"))):
        for suffix in suffixes:
            (path := folder / f"file{suffix}").write_bytes(opening + content)
            with suppress(dqc.DqcError):
                assert reader(path)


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


@settings(max_examples=300)
@given(st.data())
def test_checkpoints(folder, checkpoints, data):
    shutil.rmtree(copy := folder / "copy", ignore_errors=True)
    shutil.copytree(data.draw(st.sampled_from(checkpoints)), copy)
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
    with suppress(dqc.DqcError):
        assert dqc.plan_of(dqc.load(copy, backend="reference")).bytes
        dqc.checkpoint.manifest.verify(copy)
