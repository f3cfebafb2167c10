import json
import sys

import diffusers
import pytest
import torch

from dqc.checkpoint.classes import build_on_meta, config_of
from dqc.checkpoint.tensor_files import create_file
from tests.support.cli import python

MEASURE = """
import sys, torch, diffusers, dqc
from pathlib import Path
from dqc.loading.file_to_file import quantize_files
from dqc.tools.memory import PeakMemory

diffusers.FluxTransformer2DModel
source = Path(sys.argv[1])
with PeakMemory(torch.device("cpu")) as streaming:
    plan = quantize_files(source, dqc.Recipe.of("int8"), source.with_name("out"), device="cpu")
with PeakMemory(torch.device("cpu")) as loading:
    model = dqc.load(source, "int8")
print(streaming.bytes - streaming.start, loading.bytes - loading.start - plan.bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files")
def test_a_large_source_never_sits_in_memory(tmp_path):
    model = build_on_meta(diffusers.FluxTransformer2DModel, {"num_layers": 1, "num_single_layers": 1}, torch.bfloat16)
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_text(json.dumps(config_of(model)))
    places = create_file(source / "diffusion_pytorch_model.safetensors", model.state_dict())
    last = max(places.values(), key=lambda place: place.offset)
    last.write(last.numel - 1, torch.ones(1))
    assert last.path.stat().st_size > 1e9
    result = python("-c", MEASURE, source)
    assert result.returncode == 0, result.stderr
    assert all(int(excess) < 250e6 for excess in result.stdout.split()), result.stdout
