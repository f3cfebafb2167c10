"""A model's files cost no more than their size to refuse. The sweep also damages them at random."""

import json
import random
import struct
import tracemalloc
from contextlib import contextmanager

import diffusers
import pytest
import torch
from safetensors.torch import load_file

import dqc
from dqc.checkpoint.foreign.gguf import read_gguf
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.stored_patterns import matches
from dqc.checkpoint.tensor_files import read_header
from dqc.loading.file_to_file import quantize_files
from dqc.loading.load_plan import LoadPlan
from dqc.tools.memory import PeakMemory
from tests.checkpoint.test_single_files import Type, write_gguf
from tests.support.families import FAMILIES
from tests.support.loras import factors, merged_by, save
from tests.support.single_files import descriptor

LIMIT, HUGE = 100e6, 1 << 40


@contextmanager
def refused_in_little_memory(message):
    tracemalloc.start()
    try:
        with pytest.raises(dqc.DqcError, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < LIMIT
    finally:
        tracemalloc.stop()


def gguf_header(tensors, fields, body=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + body


def named(name, codes, *values):
    return struct.pack(f"<Q{len(name)}s{codes}", len(name), name, *values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gguf_header(0, 1, named(b"k", "IIQ", 9, 5, HUGE)), "past its end"),
        (gguf_header(0, 1, named(b"k", "IIQ", 9, 8, HUGE)), "strings"),
        (gguf_header(0, 1, named(b"k", "IQ", 8, HUGE)), "past its end"),
        (gguf_header(HUGE, 0), "entries"),
        (gguf_header(1, 0, named(b"w", "I", 1 << 30)), "dimensions"),
        (gguf_header(1, 0, named(b"w", "IQIQ", 1, HUGE, 0, 0)), "misplaces w"),
        (gguf_header(2, 0, named(b"v", "IQIQ", 1, 4, 0, 0) + named(b"w", "IQIQ", 1, 4, 0, 0)), "misplaces w"),
    ],
    ids=range(7),
)
def test_a_ggufs_counts_are_held_against_its_size(content, message, tmp_path):
    (file := tmp_path / "x.gguf").write_bytes(content + bytes(64))
    with refused_in_little_memory(message):
        read_gguf(file)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((b'{"w":[', b"[],", 3_000_000, b"[]]}"), "items"),
        ((b"", b" ", 26_000_000, b"{}"), "bytes"),
        ((b"", b"[", 100_000, b""), "nested"),
        ((b'{"', b"w", 100_000, b'":{}}'), "name"),
        ((b'{"w":{"dtype":"U8","data_offsets":[0,0],"shape":[', b"-1,", 500_000, b"0]}}"), "damaged"),
    ],
    ids=range(5),
)
def test_a_safetensors_header_is_charged_before_it_is_expanded(parts, message, tmp_path):
    start, item, count, end = parts
    header = start + item * count + end
    (file := tmp_path / "x.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    with refused_in_little_memory(message):
        read_header(file)


@pytest.mark.parametrize("name", ["model_index.json", "config.json"])
def test_a_config_is_charged_before_it_is_expanded(name, tmp_path):
    (tmp_path / name).write_bytes(b'{"a":[' + b"[]," * 3_000_000 + b"[]]}")
    with refused_in_little_memory("items"):
        open_source(tmp_path)


def test_a_pattern_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr("dqc.checkpoint.stored_patterns.MATCH_SECONDS", 0.01)
    with pytest.raises(dqc.DqcError, match="too long to match"):
        matches(r"(\w|\w\w|.)+\d{9}$", "single_transformer_blocks.0.attn.to_q" * 3)


def test_small_factors_cannot_claim_a_huge_layer(tmp_path):
    FAMILIES["LTX-Video"].build().save_pretrained(tmp_path / "model")
    tensors = {f"diffusion_model.x.lokr_w{number}": torch.ones(300_000, 1) for number in (1, 2)}
    with refused_in_little_memory("no such layer"):
        merged_by(save(tmp_path / "lora.safetensors", tensors), tmp_path / "model")


def changed_config(model, folder, **settings):
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


@pytest.mark.parametrize(
    ("family", "setting", "message"),
    [("SD3", {"pos_embed_max_size": 2400}, "the file's is"), ("Wan 2.1", {"rope_max_seq_len": 8_000_000}, "tables of")],
)
def test_a_table_is_held_against_the_files_before_it_is_computed(family, setting, message, tmp_path):
    source = open_source(changed_config(FAMILIES[family].build(), tmp_path, **setting))
    with PeakMemory(torch.device("cpu")) as peak, pytest.raises(dqc.DqcError, match=message):
        LoadPlan.of(source, None).stream("")
    assert peak.bytes - peak.start < LIMIT


def test_a_deferred_table_that_fits_is_computed(tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.models.tables.UNCHECKED_BYTES", 1000)
    (model := FAMILIES["Wan 2.1"].build()).save_pretrained(tmp_path)
    torch.testing.assert_close(dict(dqc.load(tmp_path).named_buffers()), dict(model.named_buffers()), rtol=0, atol=0)


ODD_VALUES = [None, True, -1, 0, 3, HUGE, 1e400, 0.5, "", "(", "re:(", "\0", "x" * 300, [], [[]], [0], {}, {"a": {}}]


def damaged_bytes(raw, rng, reach):
    place = rng.randrange(reach)
    patch = rng.choice([rng.randbytes(1), b"\xff" * 8, bytes(8), b"9", b'"', b"\x09", b"\x08"])
    return raw[:place] if rng.random() < 0.05 else raw[:place] + patch + raw[place + len(patch) :]


def damaged_json(value, rng):
    """With one value, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
        return rng.choice(ODD_VALUES)
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged_json(value[key], rng)
    return value


def damaged_tensors(tensors, names, rng):
    tensors, name = dict(tensors), rng.choice(names)
    old, cut = tensors.pop(name), rng.randrange(len(name))
    dtype = rng.choice([old.dtype, torch.uint8, torch.int8, torch.bool, torch.float32, torch.complex64])
    new = torch.ones(rng.choice([(), (0,), (1,), (0, 4), (4, 0), (3, 5), (2, 2, 2), old.shape])).to(dtype)
    return tensors | rng.choice(
        [{}, {name: new}, {name: new}, {name[:cut] + rng.choice("._7(") + name[cut + 1 :]: old}]
    )


def fuzz(trials, attempt):
    """Each trial ends in a result or a DqcError, in little memory."""
    faults, refusals = {}, 0
    with PeakMemory(torch.device("cpu")) as peak:
        for seed in range(trials):
            try:
                attempt(random.Random(seed))
            except dqc.DqcError:
                refusals += 1
            except Exception as error:
                faults.setdefault(f"{error!r:.150}", seed)
    assert faults == {}
    assert 0 < refusals < trials
    assert peak.bytes - peak.start < LIMIT


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    model = diffusers.WanTransformer3DModel(**FAMILIES["Wan 2.1"].small | {"num_layers": 1})
    model.save_pretrained(folder := tmp_path_factory.mktemp("wan"))
    return folder


def plan(path, **options):
    return LoadPlan.of(open_source(path, HubOptions(**options)), None).plan


@pytest.mark.sweep
@pytest.mark.parametrize("reader", [read_gguf, read_header])
def test_fuzzed_headers(reader, tmp_path):
    state, file = {"a": torch.rand(2, 32), "b": torch.rand(4, 8), "c": torch.rand(3)}, tmp_path / "file"
    write_gguf(file, state, [Type.Q8_0]) if reader is read_gguf else save(file, state, note="x")
    raw = file.read_bytes()

    def attempt(rng):
        file.write_bytes(damaged_bytes(raw, rng, len(raw) - 200))
        for tensor in reader(file).values():
            tensor.whole()

    fuzz(4000, attempt)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["model_index.json", "transformer/config.json", "transformer/*.index.json"])
def test_fuzzed_indexes_and_configs(name, wan, tmp_path):
    model = diffusers.WanTransformer3DModel.from_pretrained(wan)
    pipe = diffusers.WanPipeline(None, None, None, diffusers.FlowMatchEulerDiscreteScheduler(), model)
    pipe.save_pretrained(tmp_path, max_shard_size="60KB")
    original = json.loads((file := next(tmp_path.glob(name))).read_text())

    def attempt(rng):
        file.write_text(json.dumps(damaged_json(original, rng)))
        plan(tmp_path)

    fuzz(120, attempt)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["vllm-omni", "modelopt", "compressed-tensors"])
def test_fuzzed_exports(layout, wan, tmp_path):
    recipe = {"method": "fp8"} if layout == "vllm-omni" else {"method": "nvfp4", "activations": "none"}
    quantize_files(wan, dqc.Recipe.of(recipe | {"include": "*.ffn.*"}), out := tmp_path / "out", layout=layout)
    config = json.loads((out / "config.json").read_text())
    file = next(out.glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}

    def attempt(rng):
        stated, stored = config["quantization_config"], tensors
        if rng.random() < 0.5:
            stated = damaged_json(stated, rng)
        else:
            stored = damaged_tensors(tensors, [name for name in tensors if "ffn.net.2.w" in name], rng)
        (out / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
        save(file, stored)
        plan(out)

    fuzz(120, attempt)


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["int8", "nvfp4"])
def test_fuzzed_comfyui_files(method, wan, tmp_path):
    recipe = dqc.Recipe.of({"method": method, "include": "*.ffn.*"})
    quantize_files(wan, recipe, file := tmp_path / "x.safetensors", layout="comfyui")
    tensors, key = {name: tensor.clone() for name, tensor in load_file(file).items()}, "blocks.0.ffn.2.comfy_quant"
    described = json.loads(bytes(tensors[key].tolist())) | {"params": {"group_size": 16}}
    formats = [described["format"], "convrot_w4a4", "asym_w4a8_int8", "mxfp8"]

    def attempt(rng):
        stored, header = tensors | {key: descriptor(**described | {"format": rng.choice(formats)})}, {}
        if rng.random() < 0.5:
            del stored[key]
            header["_quantization_metadata"] = json.dumps(damaged_json({"layers": {"blocks.0.ffn.2": described}}, rng))
        else:
            stored = damaged_tensors(stored, [name for name in stored if "ffn.2" in name], rng)
        plan(save(file, stored, **header), config=wan)

    fuzz(120, attempt)


@pytest.mark.sweep
def test_fuzzed_loras(wan, tmp_path):
    tensors = factors("blocks.0.attn1.to_q", 32, 32, alpha=2.0)[0] | factors("blocks.0.attn1.to_k", 32, 32)[0]
    tensors |= {"blocks.0.attn1.to_q.dora_scale": torch.ones(32, 1), "blocks.0.attn1.to_q.diff_b": torch.ones(32)}
    tensors |= {"blocks.0.attn1.to_v.lokr_w1": torch.ones(4, 4), "blocks.0.attn1.to_v.lokr_w2": torch.ones(8, 8)}
    options = {"r": 4, "lora_alpha": 8, "use_rslora": False, "rank_pattern": {"to_k": 4}, "alpha_pattern": {"to_k": 2}}

    def attempt(rng):
        stored, stated = tensors, options
        if rng.random() < 0.5:
            stated = damaged_json(options, rng)
        else:
            stored = damaged_tensors(tensors, list(tensors), rng)
        merged_by(save(tmp_path / "x.safetensors", stored, lora_adapter_metadata=json.dumps(stated)), wan)

    fuzz(250, attempt)
