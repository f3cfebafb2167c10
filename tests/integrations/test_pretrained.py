import diffusers
import pytest
import torch
import transformers
from diffusers.quantizers import PipelineQuantizationConfig

import dqc
from dqc.integrations import pretrained
from dqc.planning.convert import quant_layers
from dqc.tools.demo import TOY_FLUX
from tests.support.models import flux, paint, run_flux, toy

FLUX = diffusers.FluxTransformer2DModel
WEIGHTS = "diffusion_pytorch_model.safetensors"
BOTH = {"method": "fp8", "components": {"text_encoder_2": "int8"}}


@pytest.fixture
def registered(monkeypatch):
    """Undone afterwards, since other tests need the plain libraries."""
    for base in (diffusers.ModelMixin, transformers.PreTrainedModel):
        for name in ("from_pretrained", "save_pretrained"):
            monkeypatch.setattr(base, name, vars(base)[name])
    dqc.register()
    dqc.register()
    yield
    for registry in (pretrained.diffusers_registry, pretrained.transformers_registry):
        del registry.AUTO_QUANTIZATION_CONFIG_MAPPING["dqc"]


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


def test_a_pipeline_config_by_backend_name(registered):
    config = PipelineQuantizationConfig("dqc", {"method": "int8"}, components_to_quantize=["transformer"])
    pipe = diffusers.DiffusionPipeline.from_pretrained(TOY_FLUX, quantization_config=config, dtype=torch.bfloat16)
    assert torch.equal(paint(pipe), paint(toy("int8")))


def test_what_cannot_be_honoured_is_refused(registered, flux_folder, tmp_path):
    dqc.save(dqc.load(flux_folder, "int8"), tmp_path / "out")
    config = dqc.DqcConfig("fp8")
    with pytest.raises(dqc.DqcError, match="already quantized"):
        FLUX.from_pretrained(tmp_path / "out", quantization_config=config)
    with pytest.raises(dqc.DqcError, match="one device"):
        FLUX.from_pretrained(tmp_path / "out", device_map="auto")
    with pytest.raises(dqc.DqcError, match="cannot take num_layers"):
        FLUX.from_pretrained(flux_folder, quantization_config=config, num_layers=1)


@pytest.mark.parametrize("recipe", ["fp8", {"method": "fp8", "granularity": "tensor"}, "mxfp4"])
def test_without_registering_save_pretrained_still_loses_nothing(tmp_path, recipe):
    model = flux()
    dqc.quantize(model, recipe)
    model.save_pretrained(tmp_path)
    assert torch.equal(run_flux(dqc.load(tmp_path)), run_flux(model))
    with pytest.raises(ValueError, match="dqc"):
        FLUX.from_pretrained(tmp_path)
