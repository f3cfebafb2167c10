"""Folders as diffusers and other tools leave them."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file

import dqc
from dqc.checkpoint.configs import config_of
from dqc.checkpoint.foreign.swizzle import swizzle
from dqc.checkpoint.source import Source
from dqc.loading.dtypes import dtypes_text, parse_dtypes
from dqc.loading.load_plan import LoadPlan
from dqc.models import classes
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX
from tests.support import pipelines
from tests.support.cli import dqc_command
from tests.support.models import paint, relative_error, toy
from tests.support.single_files import assert_holds, scaled_fp8, write

WEIGHTS, EXACT = "diffusion_pytorch_model.safetensors", {"rtol": 0, "atol": 0}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TOY_FLUX, tmp_path / "pipe")


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("component", ["transformer", "text_encoder_2"])
def test_a_variant_is_taken_where_it_exists(folder, component):
    (file,) = (folder / component).glob("*.safetensors")
    write(file.with_suffix(".fp16.safetensors"), {name: 2 * tensor for name, tensor in load_file(file).items()})
    opened, expected = dqc.load(folder, variant="fp16"), diffusers.FluxPipeline.from_pretrained(folder, variant="fp16")
    for name in ("transformer", "text_encoder_2", "vae"):
        assert_holds(getattr(opened, name), getattr(expected, name).bfloat16().state_dict(), **EXACT)
    with pytest.raises(dqc.DqcError, match=r"bf16\.safetensors is missing"):
        dqc.load(folder, variant="bf16")


def test_the_older_name_of_a_variants_index_is_found(flux_folder, tmp_path):
    folder = shutil.copytree(flux_folder, tmp_path / "model")
    (folder / f"{WEIGHTS}.index.json").rename(folder / f"{WEIGHTS}.fp16.index.json")
    assert_holds(dqc.load(folder, variant="fp16"), dqc.load(flux_folder).state_dict(), **EXACT)


@pytest.mark.parametrize(
    ("library", "name", "current"),
    [
        ("transformers", "CLIPFeatureExtractor", "CLIPImageProcessor"),
        ("stable_diffusion", "StableDiffusionSafetyChecker", "StableDiffusionSafetyChecker"),
        ("flux", "ReduxImageEncoder", "ReduxImageEncoder"),
        ("diffusers.models.unet_2d_condition", "UNet2DConditionModel", "UNet2DConditionModel"),
    ],
)
def test_older_class_names_are_found(library, name, current):
    assert classes.find_class(library, name).__name__.startswith(current)


def test_a_model_under_its_older_class_opens_as_in_diffusers(tmp_path):
    pipe = pipelines.class_conditional()
    pipe.save_pretrained(tmp_path)
    edit(tmp_path / "model_index.json", lambda index: index | {"transformer": ["diffusers", "Transformer2DModel"]})
    edit(tmp_path / "transformer" / "config.json", lambda config: config | {"_class_name": "Transformer2DModel"})
    opened = dqc.load(tmp_path).transformer
    assert type(opened) is diffusers.DiTTransformer2DModel
    assert_holds(opened, pipe.transformer.state_dict(), **EXACT)


@pytest.mark.parametrize(("component", "pattern"), [("text_encoder_2", "shared|Dense"), ("vae", "conv1")])
def test_scales_are_applied_in_a_component_that_the_recipe_leaves_alone(folder, tmp_path, component, pattern):
    (file,) = (folder / component).glob("*.safetensors")
    stored, meant = scaled_fp8(load_file(file), pattern)
    write(file, stored | {"scaled_fp8": torch.zeros(0)})
    assert dqc_command("quantize", folder, "-m", "int8", "--dtype", "fp32", "-o", tmp_path / "out").exit_code == 0
    for opened in (dqc.load(folder, "int8", dtype="float32"), dqc.load(tmp_path / "out")):
        assert_holds(getattr(opened, component), meant, **EXACT)
    write(file, {name.replace("scale_weight", "gain"): tensor for name, tensor in stored.items()})
    with pytest.raises(dqc.DqcError, match=r"\.gain"):
        dqc.load(folder, "int8")


@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize(("is_file", "has_header"), [(False, False), (False, True), (True, True)])
def test_modelopts_extras_are_ignored_and_its_swizzled_scales_noticed(tmp_path, is_swizzled, is_file, has_header):
    """The toy's scales have one shape either way, and ModelOpt's header is the same too."""
    model = toy().transformer
    dqc.quantize(model, {"method": "nvfp4", "activations": "none"})
    dqc.save(model, folder := tmp_path / "model")
    (folder / "dqc_manifest.json").unlink()
    config = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    edit(folder / "config.json", lambda own: own | {"quantization_config": config})
    state = load_file(folder / WEIGHTS) | {"transformer_blocks.0.attn.q_bmm_quantizer._amax": torch.ones(())}
    state |= {name: swizzle(t) for name, t in state.items() if is_swizzled and name.endswith(".weight_scale")}
    header = {"quantization_config": json.dumps(config)} if has_header else {}
    file = write(tmp_path / "x.safetensors" if is_file else folder / WEIGHTS, state, **header)
    opened = dqc.load(file, config=TOY_FLUX) if is_file else dqc.load(folder)
    assert_holds(opened, model.state_dict(), **EXACT)


@pytest.mark.parametrize("sign", ["ranges", "state"])
def test_modelopts_simulated_quantization_is_not_taken_for_the_original(folder, sign):
    file = folder / "transformer" / WEIGHTS
    if sign == "state":
        file.with_name("modelopt_state.pth").touch()
    else:
        write(
            file,
            {name: t.clone() for name, t in load_file(file).items()} | {"x.weight_quantizer._amax": torch.ones(())},
        )
    with pytest.raises(dqc.DqcError, match="export_hf_checkpoint"):
        dqc.load(folder)


@pytest.mark.parametrize(
    ("component", "count"),
    [("transformer", "num_single_layers"), ("text_encoder", "num_hidden_layers"), ("text_encoder_2", "num_layers")],
)
def test_blocks_that_the_config_leaves_out_are_refused(folder, tmp_path, component, count):
    edit(folder / component / "config.json", lambda config: config | {count: config[count] - 1})
    result = dqc_command("quantize", folder, "-m", "int8", "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert "config does not explain" in " ".join(result.output.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_modular_pipeline_opens_wherever_its_components_are(tmp_path):
    def picture(pipe):
        settings = {"num_inference_steps": 2, "output_type": "pt", "output": "images"} | TOY_ARGUMENTS
        return pipe(prompt="a red circle", generator=torch.manual_seed(0), **settings)

    pipe = diffusers.ModularPipeline.from_pretrained(str(TOY_FLUX))
    pipe.load_components(dtype=torch.float32)
    pipe.save_pretrained(str(tmp_path / "saved"))
    folder = (tmp_path / "saved").rename(tmp_path / "moved")
    for name in ("vae", "tokenizer"):
        shutil.rmtree(folder / name)
        entry = [*pipe.config[name][:2], {"repo": str(TOY_FLUX), "subfolder": name}]
        edit(folder / "modular_model_index.json", lambda index, name=name, entry=entry: index | {name: entry})
    dqc.quantize(pipe, "int8")
    assert dqc_command("quantize", folder, "-m", "int8", "-o", tmp_path / "written").exit_code == 0
    dqc.save(opened := dqc.load(folder, "int8"), tmp_path / "again")
    for other in (opened, dqc.load(tmp_path / "written", dtype="float32"), dqc.load(tmp_path / "again")):
        assert type(other) is type(pipe)
        assert torch.equal(picture(other), picture(pipe))
    assert all("/" not in (tmp_path / name / "modular_model_index.json").read_text() for name in ("written", "again"))
    sampling = {"prompts": ["a red circle", "a blue square"], "steps": 2, "arguments": TOY_ARGUMENTS}
    calibrated = {"method": "int8", "smoothing": True, "calibration": sampling}
    report = dqc.compare(folder, [tmp_path / "written", calibrated], **sampling)
    assert all(30 < candidate.psnr.mean < 70 for candidate in report.candidates)
    entry = ["diffusers", "AutoencoderKL", {"subfolder": "../written/vae"}]
    edit(folder / "modular_model_index.json", lambda index: index | {"vae": entry})
    with pytest.raises(dqc.DqcError, match="outside it"):
        dqc.load(folder)


def test_each_component_gets_its_dtype(tmp_path):
    pipelines.video().save_pretrained(tmp_path / "wan")
    pipe = dqc.load(tmp_path / "wan", "int8", dtype={"vae": "float32", "default": torch.bfloat16})
    assert pipe.transformer.blocks[0].attn1.to_q.compute_dtype == pipe.text_encoder.dtype == torch.bfloat16
    assert_holds(pipe.vae, load_file(tmp_path / "wan" / "vae" / WEIGHTS), **EXACT)
    assert pipe("a", height=16, width=16, num_frames=1, num_inference_steps=1, output_type="pt")[0].isfinite().all()
    pipe = toy(dtype="transformer=fp32")
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("wide", ["vae", "transformer", "text_encoder", "text_encoder_2"])
def test_a_pipeline_that_casts_nothing_itself_runs_with_any_component_in_fp32(wide):
    pipe, plain = toy(dtype={wide: "float32", "default": "bfloat16"}), toy()
    start = {"latents": torch.randn(1, 64, pipe.transformer.config.in_channels).bfloat16()}
    assert relative_error(paint(pipe, **start), picture := paint(plain, **start)) < 0.03
    editing = diffusers.FluxImg2ImgPipeline(**pipe.components)
    assert relative_error(paint(editing, image=picture, strength=0.3, steps=4), picture) < 0.3


def test_dtypes_as_text():
    dtypes = parse_dtypes("bf16, vae=FP32")
    assert dtypes == parse_dtypes(dtypes_text(dtypes)) == {"default": torch.bfloat16, "vae": torch.float32}
    for text, message in {
        "vea=fp32": "Did you mean 'vae'",
        "vae=int8": "not a dtype",
        "bf16,default=fp16": "two",
    }.items():
        with pytest.raises(dqc.DqcError, match=message):
            toy(dtype=text)


def test_fp32_bound_for_a_gpu_gets_a_warning_with_the_cure(caplog, monkeypatch):
    monkeypatch.setattr("dqc.loading.load_plan.best_device", lambda: torch.device("cpu"))
    for dtype, device, is_warned in [("bf16", "cuda", False), ("fp32", "cpu", False), ("fp32", "cuda", True)]:
        LoadPlan.of(Source.open(TOY_FLUX), None, parse_dtypes(dtype)).warn_if_fp32(torch.device(device))
        assert ('dtype="bfloat16"' in caplog.text) == is_warned


def test_no_config_names_a_local_path():
    pipe = toy()
    pipe.text_encoder.config.part = {"_name_or_path": str(TOY_FLUX), "width": 1}
    for model in (pipe.vae, pipe.text_encoder):
        assert str(TOY_FLUX) not in json.dumps(config_of(model))
