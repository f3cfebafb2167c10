"""`--format comfyui` for the newer families, for text encoders, and in W4A8 and W6A8.

diffusers' own loader and comfy-kitchen read the files here. test_in_comfyui.py has ComfyUI run them.
"""

import json
from itertools import product

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn import functional as F

import dqc
from dqc.checkpoint.foreign.comfy_grouped import in_comfyuis_format
from dqc.checkpoint.location import HubOptions
from dqc.loading.file_to_file import quantize_files
from dqc.quant_methods import spec_for
from dqc.tools.demo import TOY_FLUX
from tests.support.families import FAMILIES
from tests.support.loras import factors, save
from tests.support.models import CALIBRATION, relative_error
from tests.support.newer_families import build, saved_for_export
from tests.support.text_encoders import TEXT_ENCODERS, build_encoder, encoded, saved_with_tokenizers

kitchen = pytest.importorskip("comfy_kitchen.tensor")

# The error of one weight in each format, with room to spare, and far below that of any misplaced row or scale.
ERRORS = {"fp8": 0.04, "int8": 0.012, "mxfp8": 0.04, "nvfp4": 0.12, "w4a8": 0.09, "w6a8": 0.025}
GROUPED = "AsymW4A8Int8Layout"


def export(model, recipe, out, **options):
    return quantize_files(model, dqc.Recipe.of(recipe), out, layout="comfyui", **options)


def sampled(cases, in_ci):
    return [pytest.param(*case, marks=pytest.mark.slow if case in in_ci else pytest.mark.sweep) for case in cases]


def description(state, layer):
    return json.loads(bytes(state[f"{layer}.comfy_quant"].tolist()))


def grouped_weight(state, layer, shape):
    fields = {"scale": "s_rel", "s_channel": "s_channel", "codebook": "codebook"}
    params = getattr(kitchen, GROUPED).Params(
        **{field: state.get(f"{layer}.weight_{suffix}") for field, suffix in fields.items()},
        **{key: description(state, layer)[key] for key in ("group_size", "convrot_groupsize")},
        orig_dtype=torch.float32,
        orig_shape=tuple(shape),
    )
    return kitchen.QuantizedTensor(state[f"{layer}.weight"], GROUPED, params)


@pytest.mark.parametrize(
    ("family", "method"),
    sampled(
        product(["LTX-2", "Krea 2", "Qwen-Image 2.1", "FLUX 3"], ERRORS),
        [("LTX-2", "int8"), ("Krea 2", "w6a8"), ("Qwen-Image 2.1", "w4a8"), ("FLUX 3", "nvfp4"), ("FLUX 3", "fp8")],
    ),
)
def test_diffusers_and_dqc_read_the_same_weights(family, method, tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.layers.weight_pieces.CPU_PIECE", 700)
    folder = saved_for_export(model := build(family).bfloat16(), tmp_path / "model")
    plan = export(folder, method, file := tmp_path / "model.safetensors")
    config = folder / "transformer" if family == "LTX-2" else folder
    quantization = diffusers.ComfyQuantizationConfig()
    theirs = type(model).from_single_file(file, config=str(config), quantization_config=quantization).state_dict()
    ours = dqc.load(file, config=folder)
    quantized = {f"{row.name}.weight" for row in plan if row.spec}
    assert quantized == {name for name, weight in theirs.items() if hasattr(weight, "comfy_quant")} != set()
    for name, weight in model.state_dict().items():
        if name in quantized:
            decoded = theirs[name].float().dequantize()
            assert relative_error(decoded, weight) < ERRORS[method]
            layer = ours.get_submodule(name.removesuffix(".weight"))
            torch.testing.assert_close(layer.dequantize(torch.float32), decoded, rtol=1e-5, atol=1e-6)
        else:
            assert torch.equal(theirs[name].float(), weight.float())


@pytest.mark.parametrize(("method", "bits"), [("w4a8", 4), ("w6a8", 6)])
def test_packed_layers_are_laid_out_as_comfy_kitchens_and_lose_less(method, bits, tmp_path):
    wan = diffusers.WanTransformer3DModel(**FAMILIES["Wan 2.1"].small | {"num_layers": 1, "ffn_dim": 1024})
    weight = wan.blocks[0].ffn.net[2].weight
    weight.normal_().mul_(torch.rand(32, 1))[3] = 0
    wan.save_pretrained(tmp_path / "wan")
    plan = export(tmp_path / "wan", method, file := tmp_path / "model.safetensors")
    state, layer = load_file(file), "blocks.0.ffn.2"
    reference = kitchen.QuantizedTensor.from_float(weight.data, GROUPED, bits=bits)
    layout = {key: (t.shape, t.dtype) for key, t in reference.state_dict(f"{layer}.weight").items()}
    assert {key: (t.shape, t.dtype) for key, t in state.items() if key.startswith(f"{layer}.weight")} == layout
    ours = grouped_weight(state, layer, weight.shape).dequantize()
    assert relative_error(ours, weight) < relative_error(reference.dequantize(), weight)
    assert not ours[3].any()
    assert not [note for note in plan.notes if "emulated" in note]
    row = next(row for row in plan if row.name == "blocks.0.ffn.net.2")
    assert row.bytes == sum(state[key].nbytes for key in layout if "codebook" not in key)


@pytest.mark.parametrize("method", ["w4a8", "w6a8"])
def test_a_weight_with_nan_poisons_its_scale(method):
    weight = torch.randn(2, 64)
    weight[1, 5] = torch.nan
    multipliers = in_comfyuis_format(spec_for(method)).weights.quantize(weight).multipliers
    assert multipliers.isfinite().flatten(1).all(1).tolist() == [True, False]


def test_layers_that_comfyui_cannot_pack_get_the_next_format(tmp_path):
    diffusers.FluxTransformer2DModel(**FAMILIES["FLUX.1"].small).save_pretrained(tmp_path / "flux")
    labels = {row.name: row.label for row in export(tmp_path / "flux", "w4a8", None)}
    assert labels["transformer_blocks.0.norm1.linear"] == "fp8 per-tensor weight-only"
    build("Krea 2", intermediate_size=80).save_pretrained(tmp_path / "krea")
    methods = {row.name: row.method for row in export(tmp_path / "krea", "w6a8", None)}
    assert [methods[f"transformer_blocks.0.ff.{layer}"] for layer in ("up", "down")] == ["w6a8", "int8"]


@pytest.mark.slow
def test_gptq_chooses_the_packed_codes(tmp_path):
    layer, errors = "single_transformer_blocks.0.proj_out", []
    pipe, inputs = dqc.load(TOY_FLUX, dtype="float32"), []
    (original := pipe.transformer.get_submodule(layer)).register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    pipe("a red circle on sand", num_inference_steps=2, height=64, width=64, max_sequence_length=16)
    for gptq in (False, True):
        recipe = {"method": "w4a8", "include": layer, "gptq": gptq}
        recipe |= {"calibration": CALIBRATION | {"steps": 2}} if gptq else {}
        export(TOY_FLUX, recipe, file := tmp_path / f"{gptq}.safetensors")
        weight = grouped_weight(load_file(file), "single_blocks.0.linear2", original.weight.shape).dequantize()
        errors.append(relative_error(torch.cat(inputs) @ weight.T, torch.cat(inputs) @ original.weight.T))
    assert errors[1] < 0.9 * errors[0]


def modulation(model):
    """At both ends of time, and between the table's rows."""
    embedding = model.time_embedder(model.time_proj(torch.tensor([0, 0.1234, 0.5, 0.9999, 1])))
    return torch.cat([*model.transformer_blocks[-1].adaln_proj(embedding)]), model.norm_out.linear(F.silu(embedding))


def test_h3_is_pruned_with_its_loras_merged_and_can_be_written_again(tmp_path):
    folder = saved_for_export(build("MiniMax-H3"), tmp_path / "h3")
    tensors = factors("blocks.1.adaln_proj.linear", 18 * 32, 128)[0] | factors("time_embedder.proj_in", 64, 32, 0.1)[0]
    lora = save(tmp_path / "lora.safetensors", tensors)
    planned = export(folder, "w4a8", None, lora=lora)
    plan = export(folder, "w4a8", file := tmp_path / "h3.safetensors", lora=lora)
    state, whole = load_file(file), dqc.load(folder, "none", lora=lora)
    assert not [name for name in state if name.startswith("time_embedder")]
    assert state["blocks.0.adaln_proj.linear.weight"].shape[1] == state["adaln_t_table"].shape[1] <= 16
    assert torch.equal(state["rope.inv_freq"], whole.rope.inv_freq)
    assert plan.source_bytes == planned.source_bytes > 3 * planned.bytes > 3 * plan.bytes
    pruned = dqc.load(file, config=folder)
    for ours, expected in zip(modulation(pruned), modulation(whole), strict=True):
        assert relative_error(ours, expected) < 1e-3
    gated = pruned.transformer_blocks[0].ff.net[0].proj.dequantize(torch.float32)
    assert relative_error(gated, whole.transformer_blocks[0].ff.net[0].proj.weight) < ERRORS["w4a8"]


@pytest.mark.slow
def test_h3_keeps_its_time_embedder_if_the_recipe_folds_nothing(tmp_path):
    folder = saved_for_export(whole := build("MiniMax-H3"), tmp_path / "h3")
    export(folder, {"method": "fp8", "fold_modulation": False}, file := tmp_path / "h3.safetensors")
    state = load_file(file)
    assert "adaln_t_table" not in state
    assert state["blocks.0.adaln_proj.linear.weight"].dtype == torch.float8_e4m3fn
    for ours, expected in zip(modulation(dqc.load(file, config=folder)), modulation(whole), strict=True):
        assert relative_error(ours, expected) < ERRORS["fp8"]


@pytest.mark.slow
def test_a_pruned_file_is_quantized_for_comfyui(tmp_path):
    folder, options = (
        saved_for_export(whole := build("MiniMax-H3"), tmp_path / "h3"),
        HubOptions(config=tmp_path / "h3"),
    )
    export(folder, {"method": "fp8", "include": "*.ff.net.2"}, file := tmp_path / "first.safetensors")
    state = {name: t.float() for name, t in load_file(file).items() if not name.endswith(("_scale", "comfy_quant"))}
    export(save(tmp_path / "bf16.safetensors", state), "int8", file := tmp_path / "int8.safetensors", options=options)
    for ours, expected in zip(modulation(dqc.load(file, config=folder)), modulation(whole), strict=True):
        assert relative_error(ours, expected) < 2e-3


@pytest.mark.slow
def test_ltx_2s_file_holds_its_connectors_and_its_settings(tmp_path):
    folder = saved_for_export(build("LTX-2.3"), tmp_path / "ltx")
    stem = "diffusion_model.audio_embeddings_connector.transformer_1d_blocks.0.attn1.to_q"
    tensors, change = factors(stem, 32, 32)
    export(folder, "int8", file := tmp_path / "ltx.safetensors", lora=save(tmp_path / "lora.safetensors", tensors))
    connector = diffusers.LTX2TextConnectors.from_pretrained(folder / "connectors").audio_connector
    with safe_open(file, "pt") as opened:
        weight = opened.get_tensor(f"{stem.partition('.')[2]}.weight")
        settings = json.loads(opened.metadata()["config"])["transformer"]
    torch.testing.assert_close(weight, connector.transformer_blocks[0].attn1.to_q.weight + change)
    assert (settings["rope_type"], settings["cross_attention_adaln"]) == ("split", True)
    with pytest.raises(dqc.DqcError, match="pipeline's connectors"):
        export(folder / "transformer", "int8", None)
    lora = save(tmp_path / "text.safetensors", factors("text_embedding_projection.video_aggregate_embed", 32, 64)[0])
    with pytest.raises(dqc.DqcError, match="video_text_proj_in"):
        export(folder, "int8", None, lora=lora)


@pytest.mark.parametrize(
    ("class_name", "method"),
    sampled(
        product(TEXT_ENCODERS, ERRORS),
        [("UMT5EncoderModel", "w6a8"), ("Qwen3VLModel", "fp8"), ("Gemma3ForConditionalGeneration", "int8")],
    ),
)
def test_a_text_encoder_is_weight_only_and_reads_back(class_name, method, tmp_path):
    folder = saved_with_tokenizers(model := build_encoder(class_name), tmp_path)
    plan = export(folder, method, file := tmp_path / "encoder.safetensors")
    assert {row.spec.activations for row in plan if row.spec} == {None}
    tokens = torch.arange(1, 12)[None]
    assert (
        0 < relative_error(encoded(dqc.load(file, config=folder), tokens), encoded(model, tokens)) < 4 * ERRORS[method]
    )
    held = {name: bytes(t.tolist()) for name, t in load_file(file).items() if name.endswith("_model")}
    expected = {
        "UMT5EncoderModel": {"spiece_model": b"spiece.model"},
        "Gemma3ForConditionalGeneration": {"spiece_model": b"tokenizer.model"},
        "Mistral3ForConditionalGeneration": {"tekken_model": b"tekken.json"},
    }
    assert held == expected.get(class_name, {})


@pytest.mark.slow
def test_h3s_text_encoder_has_the_names_that_comfyui_knows_it_by(tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.checkpoint.foreign.comfy_models._H3_ENCODER_LAYERS", 2)
    folder = saved_with_tokenizers(model := build_encoder("Qwen3VLForConditionalGeneration"), tmp_path)
    export(folder, "int8", file := tmp_path / "encoder.safetensors")
    assert {"visual.deepstack_merger_list.0.norm.weight", "model.layers.1.self_attn.q_proj.weight"} < {*load_file(file)}
    tokens = torch.arange(1, 12)[None]
    assert relative_error(encoded(dqc.load(file, config=folder), tokens), encoded(model, tokens)) < 0.05


def test_a_language_models_head_stays_unquantized(tmp_path):
    build_encoder("Qwen3ForCausalLM", tie_word_embeddings=False).save_pretrained(tmp_path)
    plan = export(tmp_path, {"method": "fp8", "include": "*"}, None)
    assert [row.name for row in plan if row.role == "linear" and not row.spec] == ["lm_head"]


def test_a_text_encoder_without_its_tokenizer_is_refused(tmp_path):
    build_encoder("UMT5EncoderModel").save_pretrained(tmp_path / "text_encoder_2")
    with pytest.raises(dqc.DqcError, match=r"has no tokenizer_2/spiece\.model"):
        export(tmp_path / "text_encoder_2", "fp8", None)


@pytest.mark.slow
def test_a_pipeline_gets_a_file_for_what_the_recipe_quantizes(tmp_path):
    encoder = {"components": {"text_encoder_2": "int8"}}
    for recipe, names in (
        ({"method": "w4a8"}, ["toy_flux-int8-text_encoder_2", "toy_flux-w4a8"]),
        ({"method": "none"}, ["toy_flux-int8-text_encoder_2"]),
    ):
        export(TOY_FLUX, recipe | encoder, out := tmp_path / recipe["method"])
        assert sorted(path.stem for path in out.glob("*.safetensors")) == names
    assert type(dqc.load(out / f"{names[0]}.safetensors", config=TOY_FLUX)).__name__ == "T5EncoderModel"
    with pytest.raises(dqc.DqcError, match="text_encoder is a CLIPTextModel"):
        export(TOY_FLUX, {"method": "int8", "components": {"text_encoder": "int8"}}, None)
