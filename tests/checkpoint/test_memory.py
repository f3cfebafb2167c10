import json
import sys

import diffusers
import pytest
import torch

from dqc.checkpoint.configs import config_of
from dqc.checkpoint.tensor_files import create_file
from dqc.models.classes import build_on_meta
from tests.support.cli import python
from tests.support.single_files import maker_state

MEASURE = """
import sys, torch, diffusers, dqc
from pathlib import Path
from dqc.checkpoint.location import HubOptions
from dqc.loading.file_to_file import quantize_files
from dqc.tools.memory import PeakMemory

diffusers.FluxTransformer2DModel
source = Path(sys.argv[1])
with PeakMemory(torch.device("cpu")) as streaming:
    plan = quantize_files(source, dqc.Recipe.of("int8"), source.with_name("out"), device="cpu")
with PeakMemory(torch.device("cpu")) as loading:
    model = dqc.load(source, "int8")
del model
with PeakMemory(torch.device("cpu")) as converting:
    file, options = source.with_name("fp8.safetensors"), HubOptions(config=source)
    quantize_files(file, dqc.Recipe.of("int8"), source.with_name("converted"), options, device="cpu")
print(streaming.bytes - streaming.start, loading.bytes - loading.start - plan.bytes)
print(converting.bytes - converting.start)
"""


def sparse_file(path, state):
    last = max(create_file(path, state).values(), key=lambda place: place.offset)
    last.write(last.numel - 1, torch.ones(1))
    return path.stat().st_size


@pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files")
@pytest.mark.slow
def test_a_large_source_never_sits_in_memory(tmp_path):
    model = build_on_meta(diffusers.FluxTransformer2DModel, {"num_layers": 1, "num_single_layers": 1}, torch.bfloat16)
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_text(json.dumps(config_of(model)))
    assert sparse_file(source / "diffusion_pytorch_model.safetensors", model.state_dict()) > 1e9
    fused = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in maker_state(model).items()}
    assert sparse_file(tmp_path / "fp8.safetensors", fused) > 5e8
    result = python("-c", MEASURE, source)
    assert result.returncode == 0, result.stderr
    assert all(int(excess) < 250e6 for excess in result.stdout.split()), result.stdout
