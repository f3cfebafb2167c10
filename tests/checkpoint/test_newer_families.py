"""Single files and LoRAs in the makers' names. test_maker_names.py holds the tables to diffusers' converters."""

import diffusers
import pytest
import torch

import dqc
from tests.support.loras import assert_changes, factors, merged_by, pipeline_folder, save
from tests.support.newer_families import NEWER_FAMILIES, build, ltx_connectors
from tests.support.single_files import PREFIX, maker_state, prefixed, renamed, write
from tests.support.tiers import slow_but

PEFT = (".lora_B.weight", ".lora_A.weight")
DIFFSYNTH = (".lora_B.default.weight", ".lora_A.default.weight")


def opened(state, model, folder):
    model.save_config(folder)
    return dqc.load(write(folder / "file.safetensors", state), config=folder).state_dict()


@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_a_makers_file_is_read_by_the_table_alone(family, tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.checkpoint.foreign.renaming._converter", lambda model: None)
    model = build(family)
    state = {name: t.flatten() if name.endswith(".mod.lin") else t for name, t in maker_state(model).items()}
    torch.testing.assert_close(opened(prefixed(PREFIX, state), model, tmp_path), model.state_dict(), rtol=0, atol=0)


def test_flux_3_opens_as_comfyui_saves_it(tmp_path):
    model = build("FLUX 3")
    state = renamed(maker_state(model), {r"_norm\.scale": "_norm.weight"})
    for name in [name for name in state if ".q_proj." in name]:
        parts = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        state[name.replace("q_proj", "qkv")] = torch.cat(parts)
    torch.testing.assert_close(opened(state, model, tmp_path), model.state_dict(), rtol=0, atol=0)


def test_only_the_spare_tensors_that_the_table_knows_are_dropped(tmp_path):
    model = build("LTX-2.3")
    state = maker_state(model) | {"video_embeddings_connector.learnable_registers": torch.ones(4, 4)}
    assert opened(state, model, tmp_path).keys() == model.state_dict().keys()
    with pytest.raises(dqc.DqcError, match=r"holds transformer_blocks\.1\.attn1\.to_q\.weight"):
        opened(state | {"transformer_blocks.1.attn1.to_q.weight": torch.ones(32, 32)}, model, tmp_path)


@pytest.mark.parametrize("rows", [0.5, 2])
def test_a_fused_layer_of_another_size_is_refused(rows, tmp_path):
    model = build("MiniMax-H3")
    state = maker_state(model) | {"blocks.1.attn.qkv_proj.weight": torch.ones(int(96 * rows), 32)}
    with pytest.raises(dqc.DqcError, match=r"to_q\.weight is \[\d+, 32\], not \[32, 32\]"):
        opened(state, model, tmp_path)


def changes_by_diffusers(loader, tensors):
    state = loader.lora_state_dict(dict(tensors))
    downs = {name.removeprefix("transformer."): down for name, down in state.items() if ".lora_A." in name}
    ups = {name: state[f"transformer.{name.replace('lora_A', 'lora_B')}"] for name in downs}
    return {name.replace(".lora_A", ""): ups[name] @ down for name, down in downs.items()}


LOADERS = {"MiniMax-H3": "MiniMaxH3", "LTX-2.3": "LTX2", "Krea 2": "Krea2", "FLUX 3": "Flux3"}


@pytest.mark.parametrize("family", slow_but(["MiniMax-H3"], LOADERS))
def test_kohyas_names_land_where_diffusers_puts_the_dotted_ones(family, tmp_path):
    (model := build(family)).save_pretrained(tmp_path / "model")
    dotted, flat = {}, {}
    for name, weight in maker_state(model).items():
        if name.endswith(".weight") and weight.ndim == 2 and "blocks" in name:
            layer = name.removesuffix(".weight")
            tensors, _ = factors(f"diffusion_model.{layer}", *weight.shape, suffixes=PEFT)
            dotted |= tensors
            stem = f"lora_unet_{layer.replace('.', '_')}"
            flat[f"{stem}.lora_up.weight"], flat[f"{stem}.lora_down.weight"] = tensors.values()
    expected = changes_by_diffusers(getattr(diffusers.loaders, f"{LOADERS[family]}LoraLoaderMixin"), dotted)
    assert_changes(save(tmp_path / "lora.safetensors", flat), tmp_path / "model", expected)


def test_diffsynths_h3_lora_has_its_rows_head_by_head(tmp_path):
    build("MiniMax-H3", attention_head_dim=128).save_pretrained(tmp_path / "model")
    tensors, _ = factors("blocks.1.attn.qkv_proj", 3 * 256, 32, suffixes=DIFFSYNTH)
    expected = changes_by_diffusers(diffusers.loaders.MiniMaxH3LoraLoaderMixin, tensors)
    assert_changes(save(tmp_path / "lora.safetensors", tensors), tmp_path / "model", expected)


@pytest.mark.parametrize(
    ("family", "stem", "layers"),
    [
        ("Qwen-Image 2.1", "transformer_blocks_1_img_mlp_gate_up", ["img_mlp.gate_layer", "img_mlp.proj"]),
        ("FLUX 3", "single_blocks_1_qkv", ["attn.to_q", "attn.to_k", "attn.to_v"]),
    ],
)
def test_a_lora_for_comfyuis_fused_layer_is_split(family, stem, layers, tmp_path):
    (model := build(family)).save_pretrained(tmp_path / "model")
    blocks = "single_transformer_blocks" if family == "FLUX 3" else "transformer_blocks"
    names = [f"{blocks}.1.{layer}.weight" for layer in layers]
    tensors, change = factors(f"lora_unet_{stem}", len(names) * len(model.get_parameter(names[0])), 32)
    expected = dict(zip(names, change.chunk(len(names)), strict=True))
    assert_changes(save(tmp_path / "lora.safetensors", tensors), tmp_path / "model", expected)


def test_an_sd_scripts_lora_for_anima_lands_where_diffusers_puts_its_layers(tmp_path):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_embed_dim": 32, "adaln_lora_dim": 32}
    diffusers.CosmosTransformer3DModel(num_layers=1, extra_pos_embed_type=None, **sizes).save_pretrained(tmp_path / "m")
    dotted = {}
    for layer, rows in {"self_attn.q_proj": 32, "cross_attn.output_proj": 32, "mlp.layer1": 128}.items():
        dotted |= factors(f"diffusion_model.blocks.0.{layer}", rows, 32, suffixes=PEFT)[0]
    flat = renamed(dotted, {"diffusion_model": "lora_unet", r"\.(?=.*\.lora_)": "_"})
    expected = changes_by_diffusers(diffusers.loaders.AnimaLoraLoaderMixin, dotted)
    assert_changes(save(tmp_path / "lora.safetensors", flat), tmp_path / "m", expected)


def test_a_part_that_diffusers_split_off_goes_to_its_component(tmp_path):
    model = build("LTX-2")
    folder = tmp_path / "ltx"
    pipeline_folder(folder, diffusers.LTX2Pipeline, transformer=model, connectors=ltx_connectors(model))
    layers = {
        "audio_patchify_proj": ("transformer.audio_proj_in", 8),
        "video_embeddings_connector_transformer_1d_blocks_0_attn1_to_q": (
            "connectors.video_connector.transformer_blocks.0.attn1.to_q",
            32,
        ),
        "text_embedding_projection_aggregate_embed": ("connectors.text_proj_in", 64),
    }
    tensors, expected = {}, {}
    for stem, (layer, columns) in layers.items():
        pair, expected[f"{layer}.weight"] = factors(f"lora_unet_{stem}", 32, columns)
        tensors |= pair
    assert_changes(file := save(tmp_path / "lora.safetensors", tensors), folder, expected)
    with pytest.raises(dqc.DqcError, match="a part for the connectors"):
        merged_by(file, folder, subfolder="transformer")
