import json

import pytest
import torch
from torch import nn

import dqc
from dqc.serving import wire
from tests.support.loras import factors, save, write_lora
from tests.support.models import RECIPES, compile_single_blocks, flux, paint, run_flux, structured_inputs, toy

LAYER = "transformer_blocks.0.attn.to_q.weight"


def retrained(model):
    return {name: tensor + 0.02 * torch.randn_like(tensor) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_an_update_equals_a_fresh_load_in_the_same_storage(flux_folder, recipe):
    model, fresh, new = dqc.load(flux_folder, recipe), dqc.load(flux_folder), retrained(flux())
    places = [(id(parameter), parameter.data_ptr()) for parameter in model.parameters()]
    assert dqc.update_weights(model, iter(new.items()))[0].updated == len(new)
    fresh.load_state_dict(new)
    dqc.quantize(fresh, recipe)
    assert torch.equal(run_flux(model), run_flux(fresh))
    assert places == [(id(parameter), parameter.data_ptr()) for parameter in model.parameters()]


@pytest.mark.slow
def test_a_compiled_pipeline_with_an_adapter_takes_new_weights_without_recompiling(tmp_path):
    pipe, fresh = toy("int8"), toy()
    fresh.transformer.load_state_dict(new := retrained(fresh.transformer))
    dqc.quantize(fresh, "int8")
    for own in (pipe, fresh):
        own.load_lora_weights(write_lora(tmp_path, 1))
    stats = compile_single_blocks(pipe)
    before, stats.forbid_recompiles = paint(pipe), True
    dqc.update_weights(pipe, {f"transformer.{name}": tensor for name, tensor in new.items()})
    assert torch.equal(paint(pipe), paint(fresh))
    assert not torch.equal(paint(pipe), before)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ((LAYER.replace("to_q", "toq"), torch.zeros(48, 48)), "Did you mean"),
        ((LAYER, torch.zeros(48, 47)), r"\[48, 47\], but"),
        ((LAYER, torch.zeros(48, 48, dtype=torch.int8)), "int8"),
        ((LAYER, torch.full((48, 48), torch.nan)), "NaN or Inf"),
        (("x_embedder.weight", torch.zeros(48, 16)), "twice"),
    ],
)
def test_one_unfit_tensor_leaves_everything_as_it_was(flux_folder, last, message):
    model = dqc.load(flux_folder, "int8")
    before = run_flux(model)
    with pytest.raises(dqc.DqcError, match=message):
        dqc.update_weights(model, [*((name, t) for name, t in retrained(flux()).items() if name != LAYER), last])
    assert torch.equal(run_flux(model), before)


def test_a_calibrated_layer_is_refused():
    model = nn.Sequential(nn.Linear(64, 64))
    dqc.quantize(model, {"method": "mxfp4", "gptq": True}, inputs=structured_inputs(64))
    with pytest.raises(dqc.DqcError, match="was calibrated"):
        dqc.update_weights(model, {"0.weight": torch.zeros(64, 64)})


def test_an_update_drops_a_merged_lora_only_if_told_to_and_the_record_follows(flux_folder, tmp_path):
    def recorded():
        dqc.save(model, tmp_path / "out", force=True)
        return json.loads((tmp_path / "out" / "dqc_manifest.json").read_text())["provenance"]

    lora = save(tmp_path / "style.safetensors", factors(f"transformer.{LAYER.removesuffix('.weight')}", 48, 48)[0])
    model, new = dqc.load(flux_folder, "int8", lora=lora), retrained(flux())
    with pytest.raises(dqc.DqcError, match=r"style\.safetensors is merged.*drop_loras=True"):
        dqc.update_weights(model, new)
    assert "overwritten" not in recorded()["loras"][0]
    dqc.update_weights(model, {LAYER: new[LAYER]}, drop_loras=True)
    assert recorded()["loras"][0]["overwritten"] == "possibly"
    dqc.update_weights(model, new, drop_loras=True)
    assert recorded() == {"recipe": {"method": "int8"}}


def test_a_replica_does_not_start_from_the_files_if_its_peer_was_updated(flux_folder, monkeypatch):
    replies = iter(["the two have different plans", {"": {"is_updated": True}}])
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr(wire, "send_json", lambda peer, offer: None)
    monkeypatch.setattr(wire, "receive_json", lambda peer: next(replies))
    with pytest.raises(dqc.DqcError, match="has updated weights"):
        dqc.load(flux_folder, "int8", peer=dqc.Peer(0))
