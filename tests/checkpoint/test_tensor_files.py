"""Reading safetensors files in pieces, held against the safetensors library."""

import json
import os
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load, load_file, save, save_file

import dqc
from dqc.checkpoint.tensor_files import read_header

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize("change", ["replaced", "rewritten", "rewritten with its old times", "deleted"])
def test_a_file_that_changes_after_its_header_was_read_is_refused(tmp_path, change):
    save_file({"w": torch.zeros(8)}, path := tmp_path / "a.safetensors")
    tensor, before = read_header(path)["w"], path.stat()
    assert not tensor.read(0, 4).any()
    while path.exists() and path.stat().st_ctime_ns == before.st_ctime_ns:  # Until the file system's clock ticks.
        if change == "deleted":
            path.unlink()
        elif change == "replaced":
            save_file({"w": torch.ones(8)}, tmp_path / "b")
            os.replace(tmp_path / "b", path)
        else:
            path.write_bytes(save({"w": torch.ones(8)}))
    if "old times" in change:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(dqc.DqcError, match=r"changed while it was being read|no longer be read"):
        tensor.read(4, 8)


@given(place=st.integers(0, 200), byte=st.sampled_from(b'0129-"[]{},:\0\xff'), length=st.sampled_from([None, 5, -1]))
def test_a_damaged_header_is_refused_or_read_as_safetensors_reads_it(tmp_path, place, byte, length):
    raw = bytearray(save({"a": torch.rand(2, 3), "b": torch.ones(0), "c": torch.tensor(7, dtype=torch.int8)}))
    raw[place % len(raw)] = byte
    (path := tmp_path / "x.safetensors").write_bytes(raw := bytes(raw[:length]))
    try:
        expected = load(raw)
    except SafetensorError:
        with pytest.raises(dqc.DqcError):
            read_header(path)
    else:
        found = {name: tensor.whole() for name, tensor in read_header(path).items()}
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_file_larger_than_any_memory_opens(tmp_path):
    size = 1 << 40
    text = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (tmp_path / "huge.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\7")
    assert read_header(tmp_path / "huge.safetensors")["w"].read(size - 2, size).tolist() == [0, 7]
    (tmp_path / "huge.safetensors").unlink()


@pytest.mark.parametrize(
    ("method", "field", "byte"),
    [
        ("fp8", "weight", 0x7F),
        ("mxfp8", "weight", 0xFF),
        ("mxfp4", "weight_scale", 0xFF),
        ("nvfp4", "weight_scale", 0x7F),
    ],
)
def test_a_nan_code_is_refused(flux_folder, tmp_path, method, field, byte):
    dqc.save(dqc.load(flux_folder, method), tmp_path / "out")
    tensors, name = load_file(tmp_path / "out" / WEIGHTS), f"transformer_blocks.0.attn.to_q.{field}"
    tensors[name].view(torch.uint8)[-1, -1] = byte
    save_file(tensors, tmp_path / WEIGHTS)
    (tmp_path / "out" / "config.json").rename(tmp_path / "config.json")
    with pytest.raises(dqc.DqcError, match=f"{name} .* holds NaN"):
        dqc.load(tmp_path)
