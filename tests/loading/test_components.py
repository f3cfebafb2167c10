"""Every component goes through the one loader, and comes out as its own library would give it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dqc
from dqc.checkpoint.source import Source
from dqc.loading import choices
from dqc.loading.file_to_file import quantize_files
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import load_into_memory
from dqc.tools.demo import TOY_FLUX
from tests.support import pipelines
from tests.support.families import FAMILIES
from tests.support.loras import save
from tests.support.models import CALIBRATION, paint, toy

INT8, CPU = dqc.Recipe.of("int8"), torch.device("cpu")
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
T5_SIZES = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
LANGUAGE = SIZES | {"vocab_size": 32, "num_key_value_heads": 1, "head_dim": 8}
VISION = SIZES | {"image_size": 8, "patch_size": 4}


def safety_checker():
    config = transformers.CLIPConfig(text_config=SIZES, vision_config=VISION, projection_dim=8)
    return diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(config)


def qwen_vl():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLConfig(text_config=LANGUAGE, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


MODELS = {
    "T5": lambda: transformers.T5EncoderModel(transformers.T5Config(**T5_SIZES)),
    "UMT5": lambda: transformers.UMT5EncoderModel(transformers.UMT5Config(**T5_SIZES)),
    "CLIP": lambda: transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(vocab_size=32, **SIZES)),
    "SigLIP": lambda: transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)),
    "Gemma 3": lambda: transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**LANGUAGE)),
    "Qwen2.5-VL": qwen_vl,
    "safety checker": safety_checker,
    "Wan's VAE": lambda: diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
    "a VAE with a batch norm": lambda: diffusers.AutoencoderKLFlux2(
        down_block_types=("DownEncoderBlock2D",),
        up_block_types=("UpDecoderBlock2D",),
        block_out_channels=(8,),
        norm_num_groups=2,
    ),
}


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def assert_is_like(model, expected):
    """A tied parameter is listed once, so the names show the ties."""
    torch.testing.assert_close(tensors_of(model), tensors_of(expected), rtol=0, atol=0)
    assert not model.training
    assert getattr(model, "generation_config", None) == getattr(expected, "generation_config", None)
    assert getattr(model.config, "_attn_implementation", None) == getattr(expected.config, "_attn_implementation", None)


def opened(folder, model_class, dtype=torch.float32):
    return load_into_memory(LoadPlan.of(Source.open(folder, model_class=model_class), None, dtype), CPU, ())


@pytest.mark.oldest
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_as_its_library_loads_it(name, tmp_path):
    model = MODELS[name]()
    model.save_pretrained(tmp_path)
    for dtype in (torch.bfloat16, torch.float16):
        assert_is_like(opened(tmp_path, type(model), dtype), type(model).from_pretrained(tmp_path, dtype=dtype))


@pytest.mark.parametrize("factor", [1, 2])
def test_two_copies_of_a_tied_weight_are_tied_only_if_they_are_equal(factor, tmp_path):
    (model := MODELS["Gemma 3"]()).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    save(tmp_path / "model.safetensors", state | {"lm_head.weight": factor * state["model.embed_tokens.weight"]})
    assert_is_like(opened(tmp_path, type(model)), type(model).from_pretrained(tmp_path))


def test_a_whole_pipeline_keeps_its_generation_config_through_files_and_the_cache(tmp_path):
    pipe = pipelines.video_with_sound()
    pipe.text_encoder.generation_config.max_new_tokens = 7
    pipe.save_pretrained(source := tmp_path / "source")
    quantize_files(source, INT8, tmp_path / "out")
    expected = type(pipe).from_pretrained(source, dtype=torch.bfloat16)
    loaded = dqc.load(tmp_path / "out", dtype="bfloat16")
    for name in ("text_encoder", "vae", "audio_vae", "connectors", "vocoder"):
        assert_is_like(getattr(loaded, name), getattr(expected, name))
    for _ in range(2):
        loaded = dqc.load(source, {"method": "int8", "components": {"text_encoder": "int8"}}, cache=tmp_path / "cache")
        assert loaded.text_encoder.generation_config.max_new_tokens == 7


@pytest.mark.parametrize("component", ["vae", "text_encoder_2"])
def test_nan_in_any_component_is_neither_loaded_nor_written(component, tmp_path):
    source = shutil.copytree(TOY_FLUX, tmp_path / "source")
    (file,) = (source / component).glob("*.safetensors")
    state = {name: tensor.clone() for name, tensor in load_file(file).items()}
    state[max(state)].view(-1)[0] = torch.nan
    save(file, state)
    with pytest.raises(dqc.DqcError, match="holds NaN"):
        dqc.load(source)
    with pytest.raises(dqc.DqcError, match="holds NaN"):
        quantize_files(source, INT8, tmp_path / "out")


def test_a_component_comes_from_its_own_files_which_may_be_swapped_but_not_damaged(tmp_path):
    quantize_files(TOY_FLUX, INT8, out := tmp_path / "out")
    (file,) = (out / "vae").glob("*.safetensors")
    halved = {name: tensor / 2 for name, tensor in load_file(file).items()}
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    with pytest.raises(dqc.DqcError, match="has changed since it was written"):
        dqc.load(out)
    save(file, halved, format="pt")
    source = Source.open(TOY_FLUX)
    source = replace(source, models=source.models | {"vae": Source.open(out).models["vae"]})
    pipe = load_into_memory(LoadPlan.of(source, None), CPU, ())
    torch.testing.assert_close(dict(pipe.vae.state_dict()), halved, rtol=0, atol=0)


def test_nan_in_a_live_component_is_not_saved(tmp_path):
    pipe = pipelines.class_conditional()
    pipe.vae.decoder.conv_in.weight[0] = torch.nan
    with pytest.raises(dqc.DqcError, match=r"vae\.decoder\.conv_in\.weight holds NaN"):
        dqc.save(pipe, tmp_path / "out")


def test_every_writer_keeps_each_components_dtype(tmp_path):
    def dtypes(folder, **options):
        pipe = dqc.load(tmp_path / folder, **options)
        return pipe.transformer.dtype, pipe.vae.dtype

    pipelines.class_conditional().save_pretrained(source := tmp_path / "source")
    quantize_files(source, INT8, tmp_path / "streamed", dtype="float16,vae=float32")
    quantize_files(source, INT8, tmp_path / "narrow", dtype="float16")
    dqc.save(live := dqc.load(source, "int8", dtype="float16,vae=float32"), tmp_path / "saved")
    live.save_pretrained(tmp_path / "pretrained")
    for folder in ("streamed", "saved", "pretrained"):
        assert dtypes(folder) == (torch.float16, torch.float32), folder
    assert dtypes("narrow") == (torch.float16, torch.float16)
    assert dtypes("streamed", dtype="bfloat16") == (torch.bfloat16, torch.bfloat16)
    assert dtypes("streamed", dtype="transformer=bfloat16") == (torch.bfloat16, torch.float32)


def several_controlnets(unet):
    nets = [diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4,)) for _ in range(2)]
    return diffusers.StableDiffusionControlNetPipeline, "controlnet", nets


def several_adapters(unet):
    adapters = [diffusers.T2IAdapter(channels=[4], num_res_blocks=1, downscale_factor=2) for _ in range(2)]
    return diffusers.StableDiffusionAdapterPipeline, "adapter", adapters


@pytest.mark.parametrize("build", [several_adapters, pytest.param(several_controlnets, marks=pytest.mark.slow)])
def test_a_list_of_models_and_a_safety_checker_load_are_written_and_are_checked(build, tmp_path):
    unet, vae = FAMILIES["SD 1.5"].build(), diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    pipeline_class, group, members = build(unet)
    parts = {"vae": vae, "unet": unet, group: members, "scheduler": diffusers.DDIMScheduler(), "tokenizer": None}
    checker = {"safety_checker": safety_checker(), "feature_extractor": transformers.CLIPImageProcessor()}
    pipe = pipeline_class(text_encoder=None, **parts, **checker)
    pipe.save_pretrained(str(source := tmp_path / "source"))
    quantize_files(source, INT8, tmp_path / "streamed")
    dqc.save(loaded := dqc.load(source, "int8"), tmp_path / "saved")
    for other in (loaded, dqc.load(tmp_path / "streamed"), dqc.load(tmp_path / "saved")):
        for name in (group, "safety_checker"):
            assert type(getattr(other, name)) is type(getattr(pipe, name))
            torch.testing.assert_close(*(tensors_of(getattr(each, name)) for each in (other, pipe)), rtol=0, atol=0)
    next(members[1].parameters()).fill_(torch.nan)
    members[1].save_pretrained(source / f"{group}_1")
    with pytest.raises(dqc.DqcError, match="holds NaN"):
        dqc.load(source)


def test_a_cache_hit_equals_a_miss(tmp_path):
    layer = "encoder.block.0.layer.0.SelfAttention.o"
    rows, columns = Source.open(TOY_FLUX).models["text_encoder_2"].tensors[f"{layer}.weight"].shape
    factors = {"lora_B": torch.randn(rows, 4), "lora_A": torch.randn(4, columns)}
    lora = save(tmp_path / "a.safetensors", {f"text_encoder_2.{layer}.{key}.weight": t for key, t in factors.items()})
    miss, hit = (toy("int8", lora=lora, cache=tmp_path / "cache") for _ in range(2))
    assert torch.equal(paint(hit), paint(miss))
    dqc.save(hit, tmp_path / "saved")
    provenance = json.loads((tmp_path / "saved" / "dqc_manifest.json").read_text())["provenance"]
    assert provenance["recipe"] == {"method": "int8"}
    assert provenance["loras"][0]["file"] == lora.name


def test_a_calibrated_load_selects_once(monkeypatch, tmp_path):
    select, calls = choices.select, []
    monkeypatch.setattr(choices, "select", lambda *arguments: calls.append(None) or select(*arguments))
    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    calibration = CALIBRATION | {"prompts": CALIBRATION["prompts"][:2], "steps": 1}
    toy({"method": "mxfp4", "gptq": True, "include": ["transformer_blocks.0.attn.to_q"], "calibration": calibration})
    assert len(calls) == 1
    assert any((tmp_path / "calibration").iterdir())


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_an_unchanged_component_stays_in_its_file_which_a_write_leaves_alone(tmp_path):
    source = shutil.copytree(TOY_FLUX, tmp_path / "source")
    (file,) = (source / "text_encoder_2").glob("*.safetensors")
    content, pipe = file.read_bytes(), dqc.load(source, "int8")
    assert str(file) in Path("/proc/self/maps").read_text()
    pipe.text_encoder_2.shared.weight.zero_()
    assert file.read_bytes() == content
