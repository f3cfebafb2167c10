import copy
import json
import random
import shutil
from collections import Counter
from importlib import import_module

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dqc
from dqc.checkpoint.tensor_files import StoredTensor
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_FLUX
from tests.support.models import RECIPES, flux, paint, run_flux, toy, unet

WEIGHTS = "diffusion_pytorch_model.safetensors"


def write(source, recipe, out, **options):
    return quantize_files(source, dqc.Recipe.of(recipe), out, **options)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_in_memory_while_loading_and_through_a_checkpoint_are_bit_identical(flux_folder, tmp_path, recipe, monkeypatch):
    live = diffusers.FluxTransformer2DModel.from_pretrained(flux_folder, dtype=torch.bfloat16)
    plan = dqc.quantize(live, recipe)
    dqc.save(live, tmp_path / "saved")
    monkeypatch.setattr("dqc.layers.weight_pieces.CPU_PIECE", 1000)
    streamed = write(flux_folder, recipe, tmp_path / "streamed")
    for model in (dqc.load(flux_folder, recipe), dqc.load(tmp_path / "saved"), dqc.load(tmp_path / "streamed")):
        assert torch.equal(run_flux(model), run_flux(live))
    assert (tmp_path / "saved" / WEIGHTS).read_bytes() == (tmp_path / "streamed" / WEIGHTS).read_bytes()
    assert streamed.bytes == plan.bytes == sum(t.nbytes for t in load_file(tmp_path / "saved" / WEIGHTS).values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_fp32_unet_agrees_in_every_dtype(tmp_path, dtype):
    unet().save_pretrained(tmp_path / "source")
    # The copy is aligned in memory, unlike the mapped file, and MKL's FP32 sums depend on that.
    live = copy.deepcopy(diffusers.UNet2DModel.from_pretrained(tmp_path / "source", dtype=dtype))
    dqc.quantize(live, "mxfp4")
    write(tmp_path / "source", "mxfp4", tmp_path / "out", dtype=dtype)
    x = torch.randn(1, 3, 16, 16).to(dtype)
    for model in (dqc.load(tmp_path / "source", "mxfp4", dtype=dtype), dqc.load(tmp_path / "out")):
        assert torch.equal(model(x, 5).sample, live(x, 5).sample)


@pytest.fixture
def _unregistered(monkeypatch):
    """Another test may have called `dqc.register`, which lasts for the process."""
    for library in ("diffusers", "transformers"):
        known = import_module(f"{library}.quantizers.auto").AUTO_QUANTIZATION_CONFIG_MAPPING
        monkeypatch.delitem(known, "dqc", raising=False)


@pytest.mark.usefixtures("_unregistered")
def test_a_pipeline_with_quantized_text_encoders_is_self_contained(tmp_path):
    recipe = {"method": "fp8", "components": {"text_encoder": "mxfp8", "text_encoder_2": "int8"}}
    live = diffusers.FluxPipeline.from_pretrained(TOY_FLUX, dtype=torch.bfloat16)
    dqc.quantize(live, recipe)
    dqc.save(live, tmp_path / "saved")
    write(shutil.copytree(TOY_FLUX, tmp_path / "source"), recipe, tmp_path / "streamed")
    shutil.rmtree(tmp_path / "source")
    expected = paint(live)
    for pipe in (toy(recipe), dqc.load(tmp_path / "saved"), dqc.load(tmp_path / "streamed")):
        assert torch.equal(paint(pipe), expected)
    with pytest.raises(OSError, match="no file named"):
        transformers.T5EncoderModel.from_pretrained(tmp_path / "streamed" / "text_encoder_2")


@pytest.mark.usefixtures("_unregistered")
def test_plain_diffusers_refuses_a_checkpoint(tmp_path):
    write(TOY_FLUX, "int8", tmp_path / "out")
    with pytest.raises(ValueError, match="dqc"):
        diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out")


def test_order_and_sharding_change_nothing_and_each_value_is_read_once(flux_folder, tmp_path, monkeypatch):
    tensors = list(flux().to(torch.bfloat16).state_dict().items())
    random.Random(0).shuffle(tensors)
    shutil.copy(flux_folder / "config.json", tmp_path)
    for shard in range(7):
        save_file(dict(tensors[shard::7]), tmp_path / f"part{shard}.safetensors")
    weight_map = {name: f"part{index % 7}.safetensors" for index, (name, _) in enumerate(tensors)}
    (tmp_path / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    expected, counts, read = run_flux(dqc.load(flux_folder, "int8")), Counter(), StoredTensor.read

    def counting(stored, start, stop):
        counts[stored] += stop - start
        return read(stored, start, stop)

    monkeypatch.setattr(StoredTensor, "read", counting)
    assert torch.equal(run_flux(dqc.load(tmp_path, "int8")), expected)
    assert len(counts) == len(tensors)
    assert all(count == stored.numel for stored, count in counts.items())


def test_a_dry_run_reads_no_weight_and_predicts_the_size(flux_folder, tmp_path, monkeypatch):
    write(flux_folder, "mxfp4", tmp_path / "out", shard_bytes=50_000)
    shards = list((tmp_path / "out").glob("*.safetensors"))
    assert len(shards) > 2
    assert torch.equal(run_flux(dqc.load(tmp_path / "out")), run_flux(dqc.load(flux_folder, "mxfp4")))
    monkeypatch.delattr(StoredTensor, "read")
    assert write(flux_folder, "mxfp4", None).bytes == sum(t.nbytes for s in shards for t in load_file(s).values())


@pytest.mark.parametrize(
    ("name", "codes", "scale_name", "scales"),
    [
        ("int8", (torch.int8, (192, 48)), "weight_scale", (torch.float32, (192, 1))),
        ("fp8", (torch.float8_e4m3fn, (192, 48)), "weight_scale", (torch.float32, (192, 1))),
        ("fp8-tensor", (torch.float8_e4m3fn, (192, 48)), "weight_scale", (torch.float32, ())),
        ("fp8-block", (torch.float8_e4m3fn, (192, 48)), "weight_scale_inv", (torch.float32, (2, 1))),
        ("mxfp8", (torch.float8_e4m3fn, (192, 48)), "weight_scale", (torch.uint8, (192, 2))),
        ("mxfp4", (torch.uint8, (192, 24)), "weight_scale", (torch.uint8, (192, 2))),
    ],
)
def test_files_hold_true_dtypes_under_the_usual_names(flux_folder, tmp_path, name, codes, scale_name, scales):
    write(flux_folder, RECIPES[name], tmp_path / "out")
    stored, layer = load_file(tmp_path / "out" / WEIGHTS), "single_transformer_blocks.0.proj_mlp"
    assert [(t.dtype, t.shape) for t in (stored[f"{layer}.weight"], stored[f"{layer}.{scale_name}"])] == [codes, scales]
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["format_version"]) == ("dqc", 3)
    assert set(config["layers"][layer]["activations"]) >= {"element", "scale", "block_rows", "block_columns"}


def test_a_variant_is_read_and_written_under_plain_names(tmp_path):
    toy().save_pretrained(tmp_path / "source", variant="bf16")
    with pytest.raises(dqc.DqcError, match="--variant"):
        dqc.load(tmp_path / "source")
    assert torch.equal(paint(dqc.load(tmp_path / "source", "int8", variant="bf16")), paint(toy("int8")))
