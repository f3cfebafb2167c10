"""A file that is whole, but not what dqc can read, is told what it seems to be."""

import gguf
import pytest
import torch
import transformers

import dqc
from dqc.tools.demo import TOY_FLUX
from tests.support.families import FAMILIES
from tests.support.loras import factors
from tests.support.models import toy
from tests.support.single_files import maker_state, write

LAYER = "blocks.0.ffn.0"
CODES, SCALES = torch.ones(64, 16, dtype=torch.uint8), torch.ones(64, 1)
# What each tool stores in place of a layer's weight.
QUANTIZED = {
    "Nunchaku": {"qweight": CODES.char(), "wscales": SCALES, "proj_down": SCALES, "smooth_factor": SCALES},
    "GPTQ or AWQ": {"qweight": CODES.int(), "scales": SCALES, "qzeros": CODES.int()},
    "bitsandbytes": {"weight": CODES, "weight.absmax": SCALES, "weight.quant_state.bitsandbytes__nf4": CODES},
    "SDNQ": {"weight": torch.ones(64, 32).to(torch.float8_e4m3fn), "scale": SCALES},
    "optimum-quanto": {"weight._data": CODES.char(), "weight._scale": SCALES},
    "torchao": {"_weight_qdata": CODES.char(), "_weight_scale": SCALES},
}
NO_MODELS = {
    "a LoRA.*--lora": factors(f"diffusion_model.{LAYER}", 64, 32, alpha=1.0)[0],
    "a LoRA.*lora=": {"lora_unet_a.lokr_w1": SCALES, "lora_unet_a.lokr_w2": SCALES},
    "a textual inversion": {"clip_l": SCALES, "clip_g": SCALES},
    "an IP-Adapter": {"image_proj.proj.weight": SCALES, "ip_adapter.1.to_k_ip.weight": SCALES},
    "an upscaler": {"body.0.rdb1.conv1.weight": SCALES},
}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    model = FAMILIES["Wan 2.1"].build()
    model.save_config(folder := tmp_path_factory.mktemp("wan"))
    return folder, maker_state(model)


def assert_told(message, file, **options):
    with pytest.raises(dqc.DqcError, match=message) as caught:
        dqc.load(file, local_files_only=True, **options)
    assert "download" not in str(caught.value).lower()


@pytest.mark.parametrize("tool", QUANTIZED)
def test_another_quantizer_is_named(wan, tmp_path, tool):
    config, state = wan
    rest = {name: tensor for name, tensor in state.items() if name != f"{LAYER}.weight"}
    stored = rest | {f"{LAYER}.{field}": tensor for field, tensor in QUANTIZED[tool].items()}
    file = write(tmp_path / "diffusion_pytorch_model.safetensors", stored)
    assert_told(f"quantized by {tool}", file, config=config)
    assert_told(f"quantized by {tool}", file)
    (tmp_path / "config.json").write_bytes((config / "config.json").read_bytes())
    assert_told(f"quantized by {tool}", tmp_path)


@pytest.mark.parametrize("kind", NO_MODELS)
def test_what_is_no_model_is_named_with_its_use(wan, tmp_path, kind):
    file = write(tmp_path / "file.safetensors", NO_MODELS[kind])
    assert_told(f"seems to be {kind}", file, config=wan[0])
    assert_told(f"seems to be {kind}", file)


def test_another_kind_of_model_is_named(wan, tmp_path):
    pipe, file = toy(), tmp_path / "file.safetensors"
    assert_told("seems to be a VAE, and not the Wan", write(file, pipe.vae.state_dict()), config=wan[0])
    assert_told("seems to be a denoiser", write(file, wan[1]), config=TOY_FLUX / "vae")
    assert_told("may be another model", file, config=TOY_FLUX)
    write(file, pipe.text_encoder_2.state_dict())
    assert_told("seems to be a language model. Name the pipeline", file)


def test_the_complaint_is_that_of_the_component_of_the_files_kind(tmp_path):
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    file = write(tmp_path / "t5.safetensors", transformers.T5EncoderModel(config).state_dict())
    assert_told("as the T5EncoderModel", file, config=TOY_FLUX)


def test_a_file_under_another_kinds_suffix_is_named(wan, tmp_path):
    torch.save({"a": SCALES}, tmp_path / "pickle.safetensors")
    assert_told("seems to be a torch.save", tmp_path / "pickle.safetensors")
    assert_told("seems to be a safetensors file", write(tmp_path / "file.gguf", wan[1]))
    writer = gguf.GGUFWriter(tmp_path / "gguf.safetensors", "wan")
    writer.write_header_to_file()
    writer.close()
    assert_told("seems to be a GGUF file", tmp_path / "gguf.safetensors")
