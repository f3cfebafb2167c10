"""Omni's Qwen-Image, Z-Image and Wan at a small size: its own loader on dqc's checkpoints, then a forward pass."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKL
from torch import nn

import dqc
import tests.support.vllm_on_cpu  # noqa: F401
from dqc.integrations.vllm import register_with_omni
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_FLUX
from tests.support.families import FAMILIES
from tests.support.folding import foldable, folded_rows
from tests.support.models import relative_error
from tests.support.omni_pipelines import in_a_worker, loader_for

pytestmark = pytest.mark.usefixtures("omni")
MODULES = {
    "Qwen-Image": "qwen_image.qwen_image_transformer",
    "Z-Image": "z_image.z_image_transformer",
    "Wan 2.1": "wan2_2.wan2_2_transformer",
}


def options_for(folder, quantization=None, **keys):
    from vllm_omni.diffusion.data import OmniDiffusionConfig, TransformerConfig

    register_with_omni()
    config = TransformerConfig.from_dict(json.loads((folder / "config.json").read_text()))
    return OmniDiffusionConfig(
        model=str(folder), dtype=torch.float32, tf_model_config=config, quantization_config=quantization, **keys
    )


class Pipeline(nn.Module):
    """A denoiser, as Omni's loader sees a pipeline."""

    def __init__(self, name, options, source):
        from importlib import import_module

        from vllm_omni.diffusion.utils.tf_utils import get_transformer_config_kwargs

        super().__init__()
        kind = getattr(import_module(f"vllm_omni.diffusion.models.{MODULES[name]}"), FAMILIES[name].class_name)
        keys = get_transformer_config_kwargs(options.tf_model_config, kind)
        keys |= {"od_config": options} if name == "Qwen-Image" else {}
        self.transformer = kind(**keys, quant_config=options.quantization_config)
        self.weights_sources = [source(options.model, None, None, "transformer.")]

    def load_weights(self, weights):
        from vllm.model_executor.models.utils import AutoWeightsLoader

        return AutoWeightsLoader(self).load_weights(weights)


def omnis_output(name, options):
    loader = loader_for(options)
    loader._init_from_load_format = lambda *unused, **keys: Pipeline(name, options, loader.ComponentSource)
    with in_a_worker(options):
        model = loader.load_model("cpu").transformer
        torch.manual_seed(1)
        inputs = FAMILIES[name].inputs()
        output = model(**inputs, **({"txt_seq_lens": [5]} if name == "Qwen-Image" else {}))[0]
    return output[0] if isinstance(output, list) else output


def saved(name, folder, recipe):
    model = FAMILIES[name].build()
    calibrates = dqc.Recipe.of(recipe).spec and dqc.Recipe.of(recipe).spec.is_calibrated
    if calibrates:  # Outlier channels, with other weights on them in Q, K and V, which smoothing then treats apart.
        for block in model.blocks:
            block.scale_shift_table.data[0, 1, :4] = 30
            block.attn1.to_k.weight.data[:, 4:8] *= 5
    expected = FAMILIES[name].run(model)
    dqc.quantize(model, recipe, inputs=[FAMILIES[name].inputs() for _ in range(4)] if calibrates else None)
    dqc.save(model, folder)
    return model, expected


@pytest.mark.parametrize("name", MODULES)
def test_a_default_checkpoint_computes_what_it_does_in_diffusers(name, tmp_path):
    model, unquantized = saved(name, tmp_path / "out", "mxfp4")
    expected = FAMILIES[name].run(model)
    assert relative_error(omnis_output(name, options_for(tmp_path / "out")), expected) < 0.1 * relative_error(
        expected, unquantized
    )


def test_a_folded_checkpoint_is_served_with_its_guards(tmp_path, monkeypatch):
    family, model = FAMILIES["Qwen-Image"], foldable("Qwen-Image")
    unquantized = family.run(model)
    assert folded_rows(dqc.quantize(model, "mxfp4"))
    dqc.save(model, tmp_path / "out")
    expected = family.run(model)
    served = omnis_output("Qwen-Image", options_for(tmp_path / "out"))
    assert relative_error(served, expected) < 0.1 * relative_error(expected, unquantized)
    too_late = replace(family, inputs=lambda: family.inputs() | {"timestep": torch.tensor([2.0])})
    monkeypatch.setitem(FAMILIES, "Qwen-Image", too_late)
    with pytest.raises(dqc.DqcError, match="not between 0 and 1"):
        omnis_output("Qwen-Image", options_for(tmp_path / "out"))


def test_q_k_and_v_of_wan_keep_their_own_smoothing(tmp_path):
    model, unquantized = saved(
        "Wan 2.1", tmp_path / "out", {"method": "mxfp4", "activations": "none", "smoothing": True}
    )
    attention, expected = model.blocks[0].attn1, FAMILIES["Wan 2.1"].run(model)
    assert not torch.equal(attention.to_q.mul_scale, attention.to_k.mul_scale)
    assert relative_error(omnis_output("Wan 2.1", options_for(tmp_path / "out")), expected) < 0.1 * relative_error(
        expected, unquantized
    )


@pytest.mark.parametrize("is_stored", [True, False])
def test_attention_is_quantized_in_the_same_layers(tmp_path, is_stored):
    recipe = {"method": "none", "attention": "fp8", "ignore": ["blocks.0.attn2"]}
    model, exact = saved("Wan 2.1", tmp_path / "out", recipe)
    FAMILIES["Wan 2.1"].build().save_pretrained(tmp_path / "source")
    options = (
        options_for(tmp_path / "out")
        if is_stored
        else options_for(tmp_path / "source", {"method": "dqc", "recipe": recipe})
    )
    expected = FAMILIES["Wan 2.1"].run(model)
    # Omni's Wan differs from diffusers' by 0.02% as it is, which tips some roundings. Exact attention would score 1.
    assert relative_error(omnis_output("Wan 2.1", options), expected) < 0.6 * relative_error(expected, exact)


def test_a_decoder_that_goes_through_omnis_loader_stays_quantized(tmp_path):
    """Z-Image's pipeline loads its autoencoder so, and cannot be built small."""
    FAMILIES["Z-Image"].build().save_pretrained(tmp_path / "denoiser")
    quantize_files(TOY_FLUX / "vae", dqc.Recipe.of("int8"), tmp_path / "vae")
    loader = loader_for(options := options_for(tmp_path / "denoiser"))

    def build(*unused, **keys):
        pipeline = Pipeline("Z-Image", options, loader.ComponentSource)
        pipeline.vae = AutoencoderKL.from_config(AutoencoderKL.load_config(tmp_path / "vae"))
        pipeline.weights_sources.append(loader.ComponentSource(str(tmp_path), "vae", None, "vae."))
        return pipeline

    loader._init_from_load_format, latents = build, torch.randn(1, 8, 4, 4)
    with in_a_worker(options), torch.no_grad():
        expected = dqc.load(tmp_path / "vae", dtype="float32").decode(latents).sample
        assert torch.equal(loader.load_model("cpu").vae.decode(latents).sample, expected)


def test_a_misspelt_pattern_is_refused_and_one_for_a_layer_that_omni_keeps_is_not(tmp_path):
    def serve(pattern):
        omnis_output("Wan 2.1", options_for(tmp_path, {"method": "dqc", "recipe": "int8", "ignore": [pattern]}))

    FAMILIES["Wan 2.1"].build().save_pretrained(tmp_path)
    serve("condition_embedder.time_proj")
    with pytest.raises(dqc.DqcError, match=r"matches no layer\. Did you mean 'blocks\.0\.ffn\.net\.2'"):
        serve("blocks.0.fnn.net.2")


def test_a_checkpoint_served_by_hub_id_is_read_as_a_folder_is(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--owner--qwen" / "snapshots" / ("a" * 40)
    saved("Qwen-Image", snapshot, "int8")
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)
    expected, options = omnis_output("Qwen-Image", options_for(snapshot)), options_for(snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    options.model = "owner/qwen"
    assert torch.equal(omnis_output("Qwen-Image", options), expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parallel_config": SimpleNamespace(use_hsdp=True)}, "--tensor-parallel-size"),
        ({"lora_backend": "distill", "lora_path": "a.safetensors"}, "dqc quantize --lora"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(tmp_path, keys, message):
    saved("Wan 2.1", tmp_path / "out", "int8")
    vars(options := options_for(tmp_path / "out")).update(keys)
    with pytest.raises(dqc.DqcError, match=message):
        loader_for(options).load_model("cpu")


def test_under_offload_a_checkpoint_is_loaded_on_the_cpu(tmp_path):
    saved("Wan 2.1", tmp_path / "out", "int8")
    loader, targets = loader_for(options := options_for(tmp_path / "out")), []

    def build(load_format, device, *unused, **keys):
        targets.append(device.type)
        return Pipeline("Wan 2.1", options, loader.ComponentSource)

    loader._init_from_load_format = build
    with in_a_worker(options):
        loader.load_model("cpu", device=torch.device("cuda"))
    assert targets == ["cpu"]


def test_the_plain_flag_names_the_one_that_works(tmp_path):
    FAMILIES["Wan 2.1"].build().save_pretrained(tmp_path)
    with pytest.raises(dqc.DqcError, match="--diffusion-quantization-config"):
        options_for(tmp_path, "dqc")
