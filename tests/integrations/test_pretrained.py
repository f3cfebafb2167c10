import copy
import weakref

import diffusers
import pytest
import torch
import transformers
from diffusers.quantizers import PipelineQuantizationConfig
from safetensors.torch import save_file

import dqc
from dqc.layers import quant_layers
from dqc.tools.demo import TOY_FLUX
from tests.support import folding
from tests.support.families import FAMILIES, wan_as_its_maker_names_it
from tests.support.mixtures import text_mixture
from tests.support.models import flux, paint, run_flux, toy

FLUX = diffusers.FluxTransformer2DModel
TOKENS = torch.arange(3, 12)[None]
WEIGHTS = "diffusion_pytorch_model.safetensors"
BOTH = {"method": "fp8", "components": {"text_encoder_2": "int8"}}


def test_a_config_quantizes_and_save_pretrained_writes_dqcs_format(registered, flux_folder, tmp_path):
    ours = dqc.load(flux_folder, "mxfp4")
    model = FLUX.from_pretrained(flux_folder, quantization_config=dqc.DqcConfig("mxfp4"), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="50KB")
    model.save_pretrained(tmp_path / "theirs")
    dqc.save(ours, tmp_path / "ours")
    assert sorted(path.name for path in (tmp_path / "theirs").iterdir()) == [
        "config.json",
        WEIGHTS,
        "dqc_manifest.json",
    ]
    for name in ("config.json", WEIGHTS):
        assert (tmp_path / "theirs" / name).read_bytes() == (tmp_path / "ours" / name).read_bytes()
    assert torch.equal(run_flux(FLUX.from_pretrained(tmp_path, subfolder="ours", device_map="cpu")), run_flux(ours))
    assert not quant_layers(FLUX.from_pretrained(flux_folder))


def test_a_pipeline_config_reaches_both_libraries_and_survives_saving(registered, tmp_path):
    mapping = {"transformer": dqc.DqcConfig("fp8"), "text_encoder_2": dqc.DqcConfig(method="int8")}
    config, expected = PipelineQuantizationConfig(quant_mapping=mapping), paint(toy(BOTH))
    pipe = diffusers.DiffusionPipeline.from_pretrained(TOY_FLUX, quantization_config=config, dtype=torch.bfloat16)
    pipe.save_pretrained(tmp_path)
    for own in (pipe, diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=torch.bfloat16), dqc.load(tmp_path)):
        assert torch.equal(paint(own), expected)


def test_save_pretrained_replaces_only_a_model_that_dqc_wrote(registered, tmp_path):
    (model := flux(1, 0)).save_pretrained(tmp_path / "original")
    content = (tmp_path / "original" / WEIGHTS).read_bytes()
    dqc.quantize(model, "int8")
    with pytest.raises(dqc.DqcError, match="may be yours"):
        model.save_pretrained(tmp_path / "original")
    assert (tmp_path / "original" / WEIGHTS).read_bytes() == content


def test_a_pipeline_config_by_backend_name(registered):
    config = PipelineQuantizationConfig("dqc", {"method": "int8"}, components_to_quantize=["transformer"])
    pipe = diffusers.DiffusionPipeline.from_pretrained(TOY_FLUX, quantization_config=config, dtype=torch.bfloat16)
    assert torch.equal(paint(pipe), paint(toy("int8")))


def test_what_cannot_be_honoured_is_refused(registered, flux_folder, tmp_path):
    dqc.save(dqc.load(flux_folder, "int8"), tmp_path / "out")
    config = dqc.DqcConfig("fp8")
    with pytest.raises(dqc.DqcError, match="already quantized"):
        FLUX.from_pretrained(tmp_path / "out", quantization_config=config)
    with pytest.raises(dqc.DqcError, match="cannot take num_layers"):
        FLUX.from_pretrained(flux_folder, quantization_config=config, num_layers=1)


@pytest.mark.parametrize("recipe", ["fp8", {"method": "fp8", "granularity": "tensor", "rotation": True}, "mxfp4"])
def test_without_registering_save_pretrained_still_loses_nothing(tmp_path, recipe):
    model = flux()
    dqc.quantize(model, recipe)
    model.save_pretrained(tmp_path)
    assert torch.equal(run_flux(dqc.load(tmp_path)), run_flux(model))
    with pytest.raises(ValueError, match="dqc"):
        FLUX.from_pretrained(tmp_path)


def test_transformers_auto_classes_quantize_and_reload(registered, tmp_path):
    model, auto = text_mixture("qwen3_moe"), transformers.AutoModel.from_pretrained
    model.save_pretrained(tmp_path / "source")
    dqc.quantize(model, "int8")
    model.save_pretrained(tmp_path / "out")
    for loaded in (auto(tmp_path / "source", quantization_config=dqc.DqcConfig("int8")), auto(tmp_path / "out")):
        assert torch.equal(loaded(TOKENS)[0], model(TOKENS)[0])
    changed = auto(tmp_path / "out", rms_norm_eps=0.5, attn_implementation="eager", dtype=torch.bfloat16)
    assert changed.norm.variance_epsilon == 0.5
    assert changed(TOKENS, output_attentions=True).attentions[0].dtype == torch.bfloat16


def test_without_registering_transformers_refuses_what_it_saved_and_dqc_opens_it(tmp_path):
    original = text_mixture("qwen3_moe")
    dqc.quantize(original, "int8")
    model, watched = copy.deepcopy(original), weakref.ref(original)
    del original
    assert watched() is None
    model.save_pretrained(tmp_path)
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(dqc.load(tmp_path)(TOKENS)[0], model(TOKENS)[0])


def test_from_single_file_quantizes_a_model_and_refuses_for_a_pipeline(registered, tmp_path):
    wan, config, file = FAMILIES["Wan 2.1"], dqc.DqcConfig("int8"), str(tmp_path / "wan.safetensors")
    model = wan.build()
    model.save_pretrained(tmp_path / "config")
    save_file(wan_as_its_maker_names_it(model), file)
    plain = wan.model_class.from_single_file(file, config=str(tmp_path / "config"))
    assert torch.equal(wan.run(plain), wan.run(model))
    loaded = wan.model_class.from_single_file(file, config=str(tmp_path / "config"), quantization_config=config)
    dqc.quantize(model, "int8")
    assert torch.equal(wan.run(loaded), wan.run(model))
    with pytest.raises(dqc.DqcError, match="file on this machine"):
        wan.model_class.from_single_file(model.state_dict(), quantization_config=config)
    for asked in (config, PipelineQuantizationConfig(quant_mapping={"transformer": config})):
        with pytest.raises(dqc.DqcError, match=r"dqc\.load"):
            diffusers.FluxPipeline.from_single_file(file, quantization_config=asked)


def test_a_controlnet_built_from_a_quantized_model_saves_as_an_unquantized_one(registered, tmp_path):
    dqc.quantize(model := flux(1, 1), "fp8")
    diffusers.FluxControlNetModel.from_transformer(model, 1, 1, 24, 2).save_pretrained(tmp_path)
    loaded = diffusers.FluxControlNetModel.from_pretrained(tmp_path)
    assert torch.equal(loaded.transformer_blocks[0].attn.to_q.weight, model.transformer_blocks[0].attn.to_q.weight)


def test_a_model_is_folded_as_dqc_load_folds_it_also_when_it_is_split(registered, tmp_path):
    (original := folding.foldable("Qwen-Image")).save_pretrained(tmp_path / "original")
    expected, kind = folding.run("Qwen-Image", dqc.load(tmp_path / "original", "int8")), type(original)
    model = kind.from_pretrained(tmp_path / "original", quantization_config=dqc.DqcConfig("int8"))
    assert folding.folded_rows(dqc.plan_of(model))
    assert model.num_parameters() == original.num_parameters()
    with pytest.raises(dqc.DqcError, match="fold_modulation: false"):
        model.dequantize()
    model.save_pretrained(tmp_path / "out")
    places = {name: "cpu" for name, _ in original.named_children()} | {"transformer_blocks": "disk"}
    split = kind.from_pretrained(tmp_path / "out", device_map=places, offload_folder=tmp_path / "disk")
    for each in (model, split):
        assert torch.equal(folding.run("Qwen-Image", each), expected)
