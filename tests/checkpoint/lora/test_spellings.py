"""Each trainer's keys, written out as its files have them, and the tensors that they must change."""

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dqc
from dqc.checkpoint.maker_names import maker_tensors
from dqc.tools.demo import TOY_FLUX
from tests.support.families import FAMILIES
from tests.support.loras import assert_changes, factors, merged_by, save

KOHYA, PEFT = (".lora_up.weight", ".lora_down.weight"), (".lora_B.weight", ".lora_A.weight")
RAW_PEFT = ".lora_B.default.weight", ".lora_A.default.weight"
XLABS, OLD_DIFFUSERS = (".up.weight", ".down.weight"), (".lora.up.weight", ".lora.down.weight")
DUAL, SINGLE, UNET = "transformer_blocks.1.", "single_transformer_blocks.1.", "attentions.0.transformer_blocks.0."
QKV, TEXT_QKV = [f"attn.to_{x}" for x in "qkv"], [f"attn.add_{x}_proj" for x in "qkv"]


def within(block, *names):
    return [block + name for name in names]


DENOISERS = [
    ("FLUX.1", "lora_unet_double_blocks_1_txt_attn_qkv", KOHYA, within(DUAL, *TEXT_QKV)),
    ("FLUX.1", "lora_unet_single_blocks_1_linear1", KOHYA, within(SINGLE, *QKV, "proj_mlp")),
    ("FLUX.1", "lora_unet_img_in", KOHYA, ["x_embedder"]),
    ("FLUX.1", "lora_unet_vector_in_out_layer", KOHYA, ["time_text_embed.text_embedder.linear_2"]),
    ("FLUX.1", "lora_unet_final_layer_linear", KOHYA, ["proj_out"]),
    ("FLUX.1", "lora_transformer_transformer_blocks_1_ff_context_net_0_proj", KOHYA, [DUAL + "ff_context.net.0.proj"]),
    ("FLUX.1", "lycoris_single_transformer_blocks_1_norm_linear", KOHYA, [SINGLE + "norm.linear"]),
    ("FLUX.1", "base_model.model.double_blocks.1.img_mod.lin", PEFT, [DUAL + "norm1.linear"]),
    ("FLUX.1", "double_blocks.1.processor.qkv_lora1", XLABS, within(DUAL, *QKV)),
    ("FLUX.1", "double_blocks.1.processor.proj_lora2", XLABS, [DUAL + "attn.to_add_out"]),
    ("FLUX.1", "single_blocks.1.processor.qkv_lora", XLABS, within(SINGLE, *QKV)),
    ("FLUX.1", "single_blocks.1.processor.proj_lora", XLABS, [SINGLE + "proj_out"]),
    ("FLUX.1", "transformer.transformer_blocks.1.attn.to_added_qkv", PEFT, within(DUAL, *TEXT_QKV)),
    ("FLUX.2", "diffusion_model.single_blocks.1.linear1", PEFT, [SINGLE + "attn.to_qkv_mlp_proj"]),
    ("FLUX.2", "lora_unet_double_stream_modulation_txt_lin", KOHYA, ["double_stream_modulation_txt.linear"]),
    ("FLUX.2", "diffusion_model.sformer_blocks.1.ff.linear_in", PEFT, [DUAL + "ff.linear_in"]),
    ("Qwen-Image", "lora_unet_transformer_blocks_1_img_mod_1", KOHYA, [DUAL + "img_mod.1"]),
    ("Qwen-Image", "transformer_blocks.1.txt_mlp.net.2", RAW_PEFT, [DUAL + "txt_mlp.net.2"]),
    ("Qwen-Image", "diffusion_model.norm_out.linear", PEFT, ["norm_out.linear"]),
    ("Z-Image", "lora_unet_layers_1_attention_qkv", KOHYA, within("layers.1.attention.to_", *"qkv")),
    ("Z-Image", "diffusion_model.noise_refiner.0.attention.out", PEFT, ["noise_refiner.0.attention.to_out.0"]),
    ("Z-Image", "diffusion_model.final_layer.adaLN_modulation.1", PEFT, ["all_final_layer.2-1.adaLN_modulation.1"]),
    ("Wan 2.1", "lora_unet_blocks_1_cross_attn_o", KOHYA, ["blocks.1.attn2.to_out.0"]),
    ("Wan 2.1", "lora_unet__blocks_1_ffn_2", KOHYA, ["blocks.1.ffn.net.2"]),
    ("Wan 2.1", "pipe.dit.blocks.1.self_attn.v", RAW_PEFT, ["blocks.1.attn1.to_v"]),
    ("Wan 2.1", "model.diffusion_model.text_embedding.2", KOHYA, ["condition_embedder.text_embedder.linear_2"]),
    ("SD3", "lora_unet_joint_blocks_1_context_block_attn_qkv", KOHYA, within(DUAL, *TEXT_QKV)),
    ("SDXL", "lora_unet_output_blocks_0_1_transformer_blocks_0_attn2_to_k", KOHYA, [f"up_blocks.0.{UNET}attn2.to_k"]),
    ("SDXL", "lora_unet_label_emb_0_2", KOHYA, ["add_embedding.linear_2"]),
    ("SD 1.5", "lora_unet_mid_block_attentions_0_proj_in", KOHYA, ["mid_block.attentions.0.proj_in"]),
    ("SD 1.5", f"unet.mid_block.{UNET}attn1.to_q", OLD_DIFFUSERS, [f"mid_block.{UNET}attn1.to_q"]),
    ("SD 1.5", f"mid_block.{UNET}attn1.processor.to_out_lora", XLABS, [f"mid_block.{UNET}attn1.to_out.0"]),
    ("LTX-Video", "diffusion_model.transformer_blocks.1.attn2.to_v", PEFT, [DUAL + "attn2.to_v"]),
    ("HunyuanVideo", "transformer.double_blocks.1.img_attn_qkv", PEFT, within(DUAL, *QKV)),
    ("HunyuanVideo", "lora_unet_double_blocks_1_txt_attn_qkv", KOHYA, within(DUAL, *TEXT_QKV)),
]


@pytest.mark.parametrize(("family", "stem", "suffixes", "layers"), DENOISERS, ids=[case[1] for case in DENOISERS])
def test_a_trainers_key_changes_its_layers(family, stem, suffixes, layers, folder_of, file):
    state = FAMILIES[family].build().state_dict()
    weights = {f"{layer}.weight": state[f"{layer}.weight"] for layer in layers}
    heights = [len(weight) for weight in weights.values()]
    tensors, change = factors(stem, sum(heights), state[f"{layers[0]}.weight"][0].numel(), 1.0, suffixes)
    expected = {name: part.view_as(weights[name]) for name, part in zip(weights, change.split(heights), strict=True)}
    assert_changes(save(file, tensors), folder_of(family), expected)


def test_a_family_without_a_table_is_placed_by_diffusers_converter_and_loses_nothing(file, tmp_path, monkeypatch):
    monkeypatch.undo()  # Whole pieces, for weights this wide.
    sizes = {"hidden_size": 2304, "num_layers": 1, "num_refiner_layers": 0, "ffn_dim_multiplier": 0.01}
    with torch.device("meta"):  # Its converter assumes the published width.
        model = diffusers.Lumina2Transformer2DModel(**sizes, cap_feat_dim=8)
    model.save_config(tmp_path / "lumina")
    zeros = {name: torch.zeros(t.shape, dtype=torch.bfloat16) for name, t in model.state_dict().items()}
    save(tmp_path / "lumina" / "diffusion_pytorch_model.safetensors", zeros)
    tensors, expected = {}, {}
    layers = {"attention.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"], "attention.out": ["attn.to_out.0"]}
    layers |= {f"feed_forward.w{n}": [f"feed_forward.linear_{n}"] for n in (1, 2, 3)}
    for theirs, ours in (layers | {"adaLN_modulation.1": ["norm1.linear"]}).items():
        shapes = {f"layers.0.{name}.weight": zeros[f"layers.0.{name}.weight"].shape for name in ours}
        heights, widths = zip(*shapes.values(), strict=True)
        own, change = factors(f"diffusion_model.layers.0.{theirs}", sum(heights), widths[0], 1.0, PEFT)
        tensors |= own
        expected |= dict(zip(shapes, change.split(heights), strict=True))
    assert_changes(save(file, tensors), tmp_path / "lumina", expected)


@pytest.mark.parametrize("family", ["FLUX.1", "SD3"])
def test_the_final_layers_shift_and_scale_trade_places(family, folder_of, file):
    stem = "lora_unet_final_layer_adaLN_modulation_1"
    (tensors, change), bias = factors(stem, 64, 32, alpha=1.0), torch.randn(64)
    expected = {"norm_out.linear.weight": change.roll(32, 0), "norm_out.linear.bias": bias.roll(32, 0)}
    assert_changes(save(file, tensors | {f"{stem}.diff_b": bias}), folder_of(family), expected)


CLIP, T5 = "encoder.layers.0.self_attn.q_proj", "encoder.block.0.layer.0.SelfAttention.q"
ENCODERS = [
    (f"lora_te1_text_model_{CLIP}".replace(".", "_"), KOHYA, f"text_encoder.{CLIP}"),
    (f"lora_te_text_model_{CLIP}".replace(".", "_"), KOHYA, f"text_encoder.{CLIP}"),
    (f"text_encoder.{CLIP}", PEFT, f"text_encoder.{CLIP}"),
    (f"text_encoder.text_model.{CLIP}.lora_linear_layer", XLABS, f"text_encoder.{CLIP}"),
    ("text_encoder.text_model.encoder.layers.0.self_attn.to_q_lora", XLABS, f"text_encoder.{CLIP}"),
    (f"text_encoders.clip_l.transformer.text_model.{CLIP}", KOHYA, f"text_encoder.{CLIP}"),
    (f"lora_te2_{T5}".replace(".", "_"), KOHYA, f"text_encoder_2.{T5}"),
    (f"lora_te3_{T5}".replace(".", "_"), KOHYA, f"text_encoder_2.{T5}"),
    (f"text_encoders.t5xxl.transformer.{T5}", KOHYA, f"text_encoder_2.{T5}"),
]


@pytest.mark.parametrize(("stem", "suffixes", "layer"), ENCODERS, ids=[case[0] for case in ENCODERS])
def test_a_text_encoders_key_changes_its_layer(stem, suffixes, layer, file):
    tensors, change = factors(stem, 64, 64, suffixes=suffixes)
    assert_changes(save(file, tensors), TOY_FLUX, {f"{layer}.weight": change})


@pytest.mark.parametrize("family", ["FLUX.1", "FLUX.2", "Qwen-Image", "Z-Image", "Wan 2.1", "SD3", "SDXL"])
def test_a_difference_for_every_tensor_of_the_makers_file_gives_the_other_model(family, folder_of, file):
    """As ComfyUI extracts one. It also shows that no two names flatten alike."""
    model = FAMILIES[family].build()
    expected = {name: torch.randn_like(tensor) for name, tensor in model.state_dict().items()}
    tensors = {}
    for name, parts in maker_tensors(model).items():
        key = (
            name.removesuffix(".bias") + ".diff_b" if name.endswith(".bias") else name.removesuffix(".weight") + ".diff"
        )
        tensors[f"diffusion_model.{key}"] = torch.cat([expected[name][start:stop] for name, start, stop in parts])
    assert_changes(save(file, tensors), folder_of(family), expected)


def test_a_kohya_file_merges_as_diffusers_fuses_it(folder_of, file):
    unet, tensors = FAMILIES["SD 1.5"].build(), {}
    for name, layer in unet.named_modules():
        if "attentions" in name and isinstance(layer, torch.nn.Linear):
            tensors |= factors(f"lora_unet_{name.replace('.', '_')}", *layer.weight.shape, alpha=0.5)[0]
    state, alphas = diffusers.StableDiffusionPipeline.lora_state_dict(dict(tensors))
    unet.load_lora_adapter(state, prefix="unet", network_alphas=alphas)
    unet.fuse_lora(0.8)
    unet.unload_lora()
    merged = dqc.load(folder_of("SD 1.5"), lora={save(file, tensors): 0.8})
    torch.testing.assert_close(merged.state_dict(), unet.state_dict())


def test_a_layer_that_a_file_holds_twice_counts_once_unless_the_two_differ(folder_of, file):
    fused, change = factors("diffusion_model.layers.0.attention.qkv", 96, 32)
    up, down = fused.values()
    apart = {"layers.0.attention.to_k.lora_B.weight": up[32:64], "layers.0.attention.to_k.lora_A.weight": down}
    expected = {f"layers.0.attention.to_{x}.weight": part for x, part in zip("qkv", change.chunk(3), strict=True)}
    assert_changes(save(file, fused | apart), folder_of("Z-Image"), expected)
    save(file, fused | {key: 2 * value for key, value in apart.items()})
    with pytest.raises(dqc.DqcError, match=r"to_k\.lora_.*qkv\.lora_.* another change"):
        merged_by(file, folder_of("Z-Image"))


STEM = "lora_unet_double_blocks_1_img_attn_proj"
STRAYS = {
    f"{STEM}.oft_blocks": ((4, 8, 8), "no part of a LoRA"),
    f"{STEM}.weight_scale": ((), "no part of a LoRA"),
    f"{STEM}.lokr_w1": ((4, 4), "lacks the factors"),
    f"{STEM}.dora_scale": ((31, 1), "31 DoRA magnitudes"),
    f"{STEM}.diff_b": ((31,), r"model's bias is \[32, 1\]"),
    f"{STEM}.alpha": ((2,), "2 numbers"),
    f"{STEM}.lora_A.weight": ((4, 32), "same tensor"),
    "lora_unet_double_blocks_0_img_attn_proj.lora_up.weight": ((32, 4), "lacks the factors"),
    "lora_unet_double_blocks_0_img_attn_proj.alpha": ((), "lacks the factors"),
    "lora_unet_double_blocks_9_img_attn_proj.diff": ((32, 32), "no such layer"),
    "lora_unet_single_blocks_0_norm_key_norm.diff_b": ((16,), "no bias there"),
}


@pytest.mark.parametrize("key", STRAYS)
def test_a_tensor_that_cannot_be_merged_is_named(key, folder_of, file):
    shape, reason = STRAYS[key]
    save(file, factors(STEM, 32, 32)[0] | {key: torch.randn(shape)})
    with pytest.raises(dqc.DqcError, match=reason) as raised:
        merged_by(file, folder_of("FLUX.1"))
    assert key in str(raised.value)


@settings(max_examples=25)
@given(st.data())
def test_no_tensor_can_be_altered_without_effect_or_error(folder_of, tmp_path_factory, data):
    torch.manual_seed(0)
    tensors = factors(STEM, 32, 32, 2.0)[0] | {
        f"{STEM}.diff_b": torch.randn(32),
        f"{STEM}.dora_scale": torch.rand(32, 1),
    }
    key = data.draw(st.sampled_from(sorted(tensors)))
    at = data.draw(st.integers(0, len(key) - 1))
    misspelled = key[:at] + data.draw(st.sampled_from(["", "x", ".", "_", "7"])) + key[at + 1 :]
    value, file, results = tensors.pop(key), tmp_path_factory.mktemp("lora") / "lora.safetensors", []
    try:
        for factor in (1, 2):
            merged = merged_by(save(file, tensors | {misspelled: value * factor}), folder_of("FLUX.1"))
            results.append(torch.cat([after.flatten() for _, after in merged.values()]))
    except dqc.DqcError:
        return
    assert not torch.equal(*results)


def test_a_diverged_lora_and_a_whole_model_are_refused(folder_of, file):
    tensors, _ = factors(STEM, 32, 32)
    tensors[f"{STEM}.lora_down.weight"][0, 0] = torch.nan
    with pytest.raises(dqc.DqcError, match=r"lora_down\.weight in .* holds NaN"):
        dqc.load(folder_of("FLUX.1"), lora=save(file, tensors))
    for tensors in ({}, FAMILIES["FLUX.1"].build().state_dict()):
        with pytest.raises(dqc.DqcError, match="holds no LoRA factors"):
            dqc.load(folder_of("FLUX.1"), lora=save(file, tensors))
