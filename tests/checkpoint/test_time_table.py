"""ComfyUI's pruned MiniMax-H3. The oracle is the whole model that the file was pruned from."""

import diffusers
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import dqc
from dqc.checkpoint.location import HubOptions
from dqc.loading.file_to_file import quantize_files
from tests.support.models import relative_error
from tests.support.whole_pipelines import h3_denoiser

ROWS, RANK = 1025, 8


@pytest.fixture(scope="module")
def whole():
    torch.manual_seed(0)
    return diffusers.MiniMaxH3Transformer3DModel.from_config(h3_denoiser().config, time_embed_dim=48).eval()


@pytest.fixture
def file(whole, tmp_path):
    """The modulation's inputs lie on one curve, and the table has their coordinates along its main directions."""
    curve = F.silu(whole.time_embedder(whole.time_proj(torch.linspace(0, 1, ROWS))))
    basis = torch.linalg.svd(curve, full_matrices=False).Vh[:RANK].T
    state = {name: tensor for name, tensor in whole.state_dict().items() if not name.startswith("time_embedder")}
    for name in [name for name in state if name.startswith("norm_out.linear")]:
        state[name.replace("norm_out", "final_layer.adaln_proj")] = state.pop(name)
    state |= {name: weight @ basis for name, weight in state.items() if name.endswith("adaln_proj.linear.weight")}
    save_file(state | {"adaln_t_table": curve @ basis}, tmp_path / "pruned.safetensors")
    whole.save_config(tmp_path / "config")
    return tmp_path / "pruned.safetensors"


def modulation(model):
    """At both ends of time, and between rows."""
    times = torch.tensor([0, 0.1234, 0.5, 0.9999, 1])
    embedding = model.time_embedder(model.time_proj(times))
    last = model.norm_out.linear(F.silu(embedding))
    return torch.cat([*(part.flatten() for part in model.transformer_blocks[-1].adaln_proj(embedding)), last.flatten()])


@pytest.mark.parametrize("method", ["none", "int8"])
def test_it_gives_the_whole_models_modulation_also_from_a_checkpoint(whole, file, method, tmp_path):
    model = dqc.load(file, method, config=tmp_path / "config")
    assert relative_error(modulation(model), modulation(whole)) < 1e-4
    assert any(row.spec for row in dqc.plan_of(model)) == (method == "int8")
    dqc.save(model, tmp_path / "saved")
    assert torch.equal(modulation(dqc.load(tmp_path / "saved")), modulation(model))
    with pytest.raises(ValueError, match="dqc"):
        diffusers.MiniMaxH3Transformer3DModel.from_pretrained(tmp_path / "saved")


def test_another_tools_layout_refuses_it(file, tmp_path):
    options = HubOptions(config=tmp_path / "config")
    with pytest.raises(dqc.DqcError, match="table of the time"):
        quantize_files(file, dqc.Recipe.of("fp8"), tmp_path / "out", options, layout="compressed-tensors")
