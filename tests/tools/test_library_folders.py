"""`compare` on folders that other libraries wrote. Each must score as that library's own live pipeline does."""

import json
import shutil
import sys

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dqc
from dqc.checkpoint.tensor_files import read_metadata
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX

BF16 = torch.bfloat16
RUN = {"prompts": ["a red circle"], "steps": 1, "arguments": TOY_ARGUMENTS, "probes": 1}
pytestmark = pytest.mark.usefixtures("without_lpips")


def pipeline(**parts):
    return diffusers.FluxPipeline.from_pretrained(TOY_FLUX, dtype=BF16, **parts)


def transformer(config):
    kind = diffusers.FluxTransformer2DModel
    return kind.from_pretrained(TOY_FLUX / "transformer", quantization_config=config, dtype=BF16, device_map="cpu")


def by_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    return pipeline(transformer=transformer(diffusers.TorchAoConfig(quantization.Int8WeightOnlyConfig(version=2))))


def by_sdnq():
    """Its text encoder too, which transformers would read as plain weights if nobody had imported SDNQ."""
    sdnq = pytest.importorskip("sdnq")
    denoiser, encoder = (sdnq.SDNQConfig(weights_dtype=kind, minimum_allowed_numel=0) for kind in ("uint4", "int8"))
    t5 = transformers.T5EncoderModel.from_pretrained(
        TOY_FLUX / "text_encoder_2", quantization_config=encoder, dtype=BF16
    )
    return pipeline(transformer=transformer(denoiser), text_encoder_2=t5)


def by_quanto():
    pytest.importorskip("optimum.quanto")
    return pipeline(transformer=transformer(diffusers.QuantoConfig(weights_dtype="int8")))


def by_bitsandbytes(**keys):
    """With its own layers, since diffusers would ask for a GPU. In training mode, NF4 is plainly dequantized."""
    layers = pytest.importorskip("bitsandbytes").nn
    pipe = pipeline()
    plain = [name for name, _ in pipe.transformer.named_children() if "blocks" not in name and name != "proj_out"]
    config = diffusers.BitsAndBytesConfig(**keys, llm_int8_skip_modules=plain, bnb_4bit_compute_dtype=BF16)
    for name, old in list(pipe.transformer.named_modules()):
        if isinstance(old, torch.nn.Linear) and name.partition(".")[0] not in plain:
            sizes = old.in_features, old.out_features
            if config.load_in_4bit:
                new = layers.LinearNF4(*sizes, compute_dtype=BF16, compress_statistics=False)
            else:
                new = layers.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=config.llm_int8_threshold)
            new.load_state_dict(old.state_dict())
            new.bias.data = old.bias.data
            pipe.transformer.set_submodule(name, new.to("cpu").train(config.load_in_4bit))
    pipe.transformer.register_to_config(quantization_config=config.to_dict())
    return pipe


WRITERS = {
    "torchao": by_torchao,
    "sdnq": by_sdnq,
    "quanto": by_quanto,
    "bitsandbytes nf4": lambda: by_bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "bitsandbytes int8": lambda: by_bitsandbytes(load_in_8bit=True),
}


@pytest.mark.parametrize(
    "library",
    [pytest.param(name, marks=pytest.mark.slow if name == "torchao" else pytest.mark.sweep) for name in WRITERS],
)
def test_a_folder_scores_as_its_live_pipeline_does(tmp_path, library):
    (live := WRITERS[library]()).save_pretrained(tmp_path)
    if library == "sdnq":  # Loading rounds its scales.
        live = diffusers.FluxPipeline.from_pretrained(tmp_path, dtype=BF16)
    report = dqc.compare(TOY_FLUX, [live, tmp_path, tmp_path / "transformer"], **RUN)
    expected, whole, lone = report.candidates
    assert 15 < whole.psnr.mean == expected.psnr.mean < 70
    assert (lone.psnr.mean == expected.psnr.mean) == (library != "sdnq")
    assert whole.disk_bytes == sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert whole.weight_bytes < 0.8 * report.reference.weight_bytes


@pytest.mark.slow
def test_pickles_are_opened_only_when_asked(tmp_path, monkeypatch):
    (live := by_torchao()).transformer.save_pretrained(tmp_path, safe_serialization=False)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", None)
        with pytest.raises(dqc.DqcError, match="--allow-pickle"):
            dqc.compare(TOY_FLUX, tmp_path, **RUN)
    expected, opened = dqc.compare(pipeline(), [live, tmp_path], allow_pickle=True, **RUN | {"probes": 0}).candidates
    assert opened.psnr.mean == expected.psnr.mean < 70


@pytest.mark.slow
def test_a_missing_tensor_is_not_left_random(tmp_path):
    by_torchao().transformer.save_pretrained(tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(file).items() if name != "proj_out.bias"}
    save_file(state, file, read_metadata(file))
    with pytest.raises(dqc.DqcError, match=r"lacks proj_out\.bias"):
        dqc.compare(TOY_FLUX, tmp_path, **RUN)


def test_a_missing_library_is_named_with_its_command(tmp_path, monkeypatch):
    folder = shutil.copytree(TOY_FLUX / "transformer", tmp_path / "theirs")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "sdnq"}}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setitem(sys.modules, "sdnq", None)
    with pytest.raises(dqc.DqcError, match="pip install -U sdnq"):
        dqc.compare(TOY_FLUX, folder, **RUN)
