"""GGUF files as ggml's tools write them. The sweep runs llama.cpp's converter, if LLAMA_CPP names a checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dqc
from tests.checkpoint.test_single_files import EXACT, Type, write_gguf
from tests.support import llama_cpp_converter
from tests.support.families import FAMILIES
from tests.support.single_files import assert_holds, maker_state, renamed, set_maker_state, write

T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
GATED = {"feed_forward_proj": "gated-gelu"}
TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TOWER = {"hidden_size": 16, "intermediate_size": 32, "patch_size": 2}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 32}
OTHER_TOWER = TOWER | {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 8}
MODELS = {
    "T5EncoderModel": T5 | GATED,
    "UMT5EncoderModel": T5 | GATED,
    "LlamaModel": TEXT | {"attention_bias": True},
    "LlamaForCausalLM": TEXT | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 1024}},
    "SmolLM3ForCausalLM": TEXT,
    "Qwen2ForCausalLM": TEXT,
    "Qwen3ForCausalLM": TEXT | {"tie_word_embeddings": True},
    "GemmaForCausalLM": TEXT,
    "Gemma2ForCausalLM": TEXT,
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": TEXT | MROPE,
        "vision_config": QWEN_TOWER | {"fullatt_block_indexes": [1]},
    },
    "Qwen3VLForConditionalGeneration": {
        "text_config": TEXT | MROPE,
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [1], "num_position_embeddings": 16},
    },
    "Gemma3ForConditionalGeneration": {
        "text_config": TEXT,
        "vision_config": OTHER_TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "Mistral3ForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": OTHER_TOWER | {"model_type": "pixtral", "head_dim": 8, "hidden_act": "silu"},
        "tie_word_embeddings": False,
    },
}
# Written out, so that the quick tests do not lean on the table that dqc reads.
NAMES = {
    r"^(model\.)?(language_model\.)?embed_tokens|^shared": "token_embd",
    r"^(model\.)?(language_model\.)?norm": "output_norm",
    r"^(model\.)?(language_model\.)?layers": "blk",
    r"^lm_head": "output",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk]_norm)": r"attn_\1",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"input_layernorm|layer\.0\.layer_norm": "attn_norm",
    r"post_attention_layernorm|layer\.1\.layer_norm": "ffn_norm",
    r"^encoder\.block": "enc.blk",
    r"^encoder\.final_layer_norm": "enc.output_norm",
    r"relative_attention_bias": "rel_b",
    r"layer\.0\.SelfAttention\.": "attn_",
    r"layer\.1\.DenseReluDense\.wi_0": "ffn_gate",
    r"layer\.1\.DenseReluDense\.wi_1": "ffn_up",
    r"layer\.1\.DenseReluDense\.wo": "ffn_down",
    r"^model\.visual\.blocks": "v.blk",
    r"^model\.visual\.merger\.ln_q": "v.post_ln",
    r"^model\.visual\.merger\.mlp": "mm",
    r"\.norm([12])": r".ln\1",
    r"attn\.proj": "attn_out",
}


def build(name, folder):
    """No two tensors are alike, so that a swap shows."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**json.loads(json.dumps(MODELS[name])))).eval()
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.05)
    model.save_pretrained(folder)
    return model


def in_llama_cpps_names(model):
    return renamed({name: weight.detach() for name, weight in model.named_parameters()}, NAMES)


def save(path, architecture, state, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for name, tensor in state.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_umt5_from_shards(tmp_path):
    model = build("UMT5EncoderModel", tmp_path)
    save(tmp_path / "umt5.gguf", "t5encoder", in_llama_cpps_names(model), split_max_tensors=12)
    first, second = sorted(tmp_path.glob("*.gguf"))
    assert_holds(dqc.load(second, config=tmp_path), model.state_dict(), **EXACT)
    second.unlink()
    with pytest.raises(dqc.DqcError, match="Put umt5-00002-of-00002"):
        dqc.load(first, config=tmp_path)


def test_llamas_rotary_rows_are_put_back_in_any_piece(tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.checkpoint.tensor_files.COPY_PIECE", 100)
    model = build("LlamaModel", tmp_path)
    state = in_llama_cpps_names(model) | {"output.weight": torch.ones(64, 32), "rope_freqs.weight": torch.ones(4)}
    for name in [name for name in state if ".attn_q." in name or ".attn_k." in name]:
        rows = [head + row for head in range(0, len(state[name]), 8) for row in (0, 4, 1, 5, 2, 6, 3, 7)]
        state[name] = state[name][rows]
    assert_holds(dqc.load(save(tmp_path / "a.gguf", "llama", state), config=tmp_path), model.state_dict(), **EXACT)


def test_gemmas_norms_lose_their_offset(tmp_path):
    model = build("GemmaForCausalLM", tmp_path)
    state = {name: tensor + name.endswith("norm.weight") for name, tensor in in_llama_cpps_names(model).items()}
    opened = dqc.load(save(tmp_path / "a.gguf", "gemma", state), config=tmp_path)
    assert_holds(opened, model.state_dict(), rtol=0, atol=1e-6)


def test_a_vision_tower_comes_from_the_file_beside_it(tmp_path):
    model = build("Qwen2_5_VLForConditionalGeneration", tmp_path)
    state = in_llama_cpps_names(model)
    tower = {name: state.pop(name) for name in list(state) if name.startswith(("v.", "mm."))}
    kernel = state.pop("model.visual.patch_embed.proj.weight")
    tower |= {"v.patch_embd.weight": kernel[:, :, 0], "v.patch_embd.weight.1": kernel[:, :, 1]}
    for name in [name for name in tower if "attn.qkv" in name]:
        parts = zip("qkv", tower.pop(name).chunk(3), strict=True)
        tower |= {name.replace("attn.qkv", f"attn_{letter}"): part for letter, part in parts}
    file = save(tmp_path / "Qwen-Q8_0.gguf", "qwen2vl", state)
    save(tmp_path / "mmproj-smaller.gguf", "clip", {name: tensor[:1] for name, tensor in tower.items()})
    with pytest.raises(dqc.DqcError, match=r"mmproj in its name.* mmproj-smaller\.gguf is another model's"):
        dqc.load(file, config=tmp_path)
    for name in ("mmproj-F16.gguf", "mmproj-F32.gguf"):
        save(tmp_path / name, "clip", {name: -tensor for name, tensor in tower.items()})
    with pytest.raises(dqc.DqcError, match="Keep one"):
        dqc.load(file, config=tmp_path)
    early_names = renamed(tower, {"ffn_up": "other", "ffn_down": "ffn_up", "other": "ffn_down"})
    for stored in (tower, early_names):
        beside = save(tmp_path / "mmproj-Qwen-F16.gguf", "clip", stored)
        assert_holds(dqc.load(file, config=tmp_path), model.state_dict(), **EXACT)
    with pytest.raises(dqc.DqcError, match=r"seems to be llama\.cpp's vision tower"):
        dqc.load(beside, config=tmp_path)


@pytest.mark.parametrize(
    ("architecture", "change", "message"),
    [
        ("mamba", {}, "architecture 'mamba', and dqc reads only"),
        ("llama", {}, "architecture llama, and no Qwen3ForCausalLM"),
        ("qwen3", {"blk.2.attn_q.weight": torch.ones(32, 32)}, r"also holds blk\.2\."),
        ("qwen3", {"blk.1.attn_q.weight": None}, r"lacks blk\.1\.attn_q"),
        ("qwen3", {"token_embd.weight": torch.ones(60, 32)}, r"is \[60, 32\], not \[64, 32\]"),
    ],
)
def test_a_text_encoder_that_does_not_fit_is_refused(tmp_path, architecture, change, message):
    state = in_llama_cpps_names(build("Qwen3ForCausalLM", tmp_path)) | change
    file = save(tmp_path / "a.gguf", architecture, {name: t for name, t in state.items() if t is not None})
    with pytest.raises(dqc.DqcError, match=message):
        dqc.load(file, config=tmp_path)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    if not (checkout := os.environ.get("LLAMA_CPP")):
        pytest.skip("LLAMA_CPP does not name a checkout")
    root = tmp_path_factory.mktemp("converted")
    models = {name: build(name, root / name) for name in MODELS}
    for name in MODELS:
        published_names = {r"^vision_tower\.(?=embeddings|encoder|post)": "vision_tower.vision_model."}
        weights = root / name / "model.safetensors"
        write(weights, renamed({key: tensor.clone() for key, tensor in load_file(weights).items()}, published_names))
        (root / name / "preprocessor_config.json").write_text('{"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}')
        # Gemma 3's converter counts the tokens, and keeps only their rows.
        (root / name / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 60}, "added_tokens": []}))
    script = Path(llama_cpp_converter.__file__)
    subprocess.run([sys.executable, script, checkout, *(root / name for name in MODELS)], check=True)
    return root, models


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpps_own_files_give_the_original_weights(converted, name):
    root, models = converted
    if name.startswith("Gemma3"):
        models[name].get_input_embeddings().weight.data[60:] = 0
        projection = models[name].model.multi_modal_projector.mm_input_projection_weight
        projection.data = projection.half().float()  # The converter always stores it so.
    opened = dqc.load(root / name / "model.gguf", config=root / name)
    assert_holds(opened, models[name].state_dict(), rtol=0, atol=1e-6 * name.startswith("Gemma"))


def test_a_folded_kernel_opens_where_a_path_and_its_descriptor_give_other_times(tmp_path, monkeypatch):
    """On Windows, `st_ctime` is the time of creation by path, and of the last change by descriptor."""
    model, file, by_descriptor = FAMILIES["Wan 2.1"].build(), tmp_path / "wan.gguf", os.fstat
    model.save_config(tmp_path)
    state = maker_state(model)
    folded = {name: tensor.flatten(0, 1) if tensor.ndim == 5 else tensor for name, tensor in state.items()}
    meant = write_gguf(file, folded, [Type.F16])
    set_maker_state(model, {name: meant[name].view(tensor.shape) for name, tensor in state.items()})

    def as_on_windows(descriptor):
        status = by_descriptor(descriptor)
        return os.stat_result(status, {"st_mtime_ns": status.st_mtime_ns, "st_ctime_ns": status.st_ctime_ns + 1})

    monkeypatch.setattr(os, "fstat", as_on_windows)
    assert_holds(dqc.load(file, config=tmp_path, dtype="float32"), model.state_dict(), **EXACT)
