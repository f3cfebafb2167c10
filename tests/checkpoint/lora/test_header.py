"""What a LoRA's header says about its strength and its layout is honoured, or refused."""

import json

import diffusers
import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import dqc
from dqc.tools.demo import TOY_FLUX
from tests.support.families import FAMILIES
from tests.support.loras import assert_changes, factors, merged_by, save, write_lora

LAYER = "blocks.0.attn1.to_q"


def adapter(**options):
    return {"lora_adapter_metadata": json.dumps(options)}


@pytest.mark.parametrize(
    ("header", "suffix", "factor"),
    [
        ({"lora_alpha": "16"}, "", 4),
        ({"alpha": "2"}, "", 0.5),
        ({"lora_alpha": "16", "use_rslora": "True"}, "", 8),
        ({"lora_config": '{"r": 4, "lora_alpha": 8, "init_lora_weights": true}'}, "", 2),
        (adapter(r=4, lora_alpha=8, an_option_of_next_year=None), "", 2),
        ({"ss_network_alpha": "4.0", "ss_huber_scale": "3", "guidance_scale": "3.5"}, "", 1),
        ({"ss_network_alpha": "Dynamic"}, "", 1),
        ({"ss_network_alpha": "2"}, ":alpha=2:3", 1.5),
        ({"ss_network_alpha": "2"}, ":alpha=rank", 1),
        ({"lora_alpha": "16", "alpha": "2"}, "@transformer:alpha=8", 2),
    ],
)
def test_the_strength_is_the_headers_or_the_users(header, suffix, factor, folder_of, file):
    tensors, change = factors(LAYER, 32, 32)
    assert_changes(
        f"{save(file, tensors, **header)}{suffix}", folder_of("Wan 2.1"), {f"{LAYER}.weight": factor * change}
    )


def test_an_alpha_tensor_outranks_the_header(folder_of, file):
    tensors, change = factors(LAYER, 32, 32, alpha=2.0)
    save(file, tensors, lora_alpha="16", ss_network_alpha="1", ss_network_args='{"rs_lora": "True"}')
    assert_changes(file, folder_of("Wan 2.1"), {f"{LAYER}.weight": change})


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"ss_network_alpha": "2"}, r"1 by its tensors, 0\.5 by ss_network_alpha.*FILE:alpha="),
        ({"lora_scale": "0.5"}, "in doubt"),
        ({"lora_alpha": "16", "alpha": "2"}, "in doubt"),
        ({"lora_alpha": "high"}, "damaged"),
        (adapter(r=8, lora_alpha=8), "in doubt"),
        (adapter(**{"transformer.lora_alpha": 8, "transformer_2.lora_alpha": 4}), "in doubt"),
        (adapter(lora_alpha=8, alpha_pattern={"self_attn.q": 1}), "names none of its layers"),
        (adapter(use_dora=True), "lost its magnitudes"),
        (adapter(fan_in_fan_out=True), "fan_in_fan_out"),
        (adapter(init_lora_weights="pissa_niter_4"), "pissa"),
        (adapter(init_lora_weights="astra"), "astra"),
        (adapter(**{"transformer.flowmap_gate": 0.25}), "flowmap_gate"),
        (adapter(swiglu_gate_first=True), "no such layer in Wan"),
        (adapter(alpha_pattern={"(": 1}), "damaged"),
        (adapter(alpha_pattern={"((a{99}){99}){99}": 1}), "too long"),
        ({"lora_adapter_metadata": "[1]"}, "damaged"),
    ],
)
def test_a_header_that_leaves_doubt_is_refused(header, message, folder_of, file):
    with pytest.raises(dqc.DqcError, match=message):
        merged_by(save(file, factors(LAYER, 32, 32)[0], **header), folder_of("Wan 2.1"))


def test_diffusers_metadata_follows_tensors_whose_prefix_was_changed(tmp_path, file):
    original = write_lora(tmp_path, 0, text_encoder=True, use_rslora=True, alpha_pattern={"to_v": 1})
    with safe_open(original, "pt") as opened:
        header = opened.metadata()
    tensors = load_file(original)
    expected = {name: after - before for name, (before, after) in merged_by(original, TOY_FLUX).items()}
    stem = "transformer.transformer_blocks.0.attn.to_v"
    torch.testing.assert_close(
        expected[f"{stem}.weight"], tensors[f"{stem}.lora_B.weight"] @ tensors[f"{stem}.lora_A.weight"] / 2
    )
    for denoiser, encoder in (("diffusion_model.", "lora_te1_"), ("", "text_encoders.clip_l.transformer.")):
        prefixes = {"transformer": denoiser, "text_encoder": encoder}
        renamed = {prefixes[key.partition(".")[0]] + key.partition(".")[2]: value for key, value in tensors.items()}
        assert_changes(save(file, renamed, **header), TOY_FLUX, expected)


@pytest.mark.skipif(not hasattr(diffusers, "MiniMaxH3Transformer3DModel"), reason="this diffusers lacks the model")
@pytest.mark.parametrize("is_gate_first", [False, True])
def test_a_gated_layers_halves_follow_the_header(is_gate_first, tmp_path, file):
    sizes = {"hidden_size": 64, "ffn_dim": 64, "text_dim": 32, "time_embed_hidden_dim": 32, "time_embed_dim": 32}
    heads = {"num_attention_heads": 2, "attention_head_dim": 32, "freq_dim": 16, "rope_freq_dim": 4}
    model = diffusers.MiniMaxH3Transformer3DModel(num_layers=1, num_refiner_layers=1, **sizes, **heads)
    model.save_pretrained(tmp_path / "model")
    gated, plain = "transformer_blocks.0.ff.net.0.proj", "transformer_blocks.0.ff.net.2"
    (first, change), (second, plain_change) = factors(gated, 128, 64), factors(plain, 64, 64)
    save(file, first | second, **adapter(**{"transformer.swiglu_gate_first": is_gate_first}))
    expected = {f"{gated}.weight": change.roll(64 if is_gate_first else 0, 0), f"{plain}.weight": plain_change}
    assert_changes(file, tmp_path / "model", expected)


@pytest.mark.parametrize("start", [True, "gaussian", "orthogonal", "olora", "pissa"])
def test_pefts_initializations_merge_only_if_they_left_the_model_alone(start, folder_of, tmp_path):
    model = FAMILIES["Wan 2.1"].build()
    before = model.get_submodule(LAYER).weight.clone()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=[LAYER], init_lora_weights=start))
    layer = model.get_submodule(LAYER)
    layer.lora_B["default"].weight.normal_()
    adapted.save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    if torch.equal(layer.base_layer.weight, before):
        assert_changes(file, folder_of("Wan 2.1"), {f"{LAYER}.weight": layer.get_delta_weight("default")})
    else:
        with pytest.raises(dqc.DqcError, match=start):
            merged_by(file, folder_of("Wan 2.1"))
