"""The real `vllm serve --omni`, asked for pictures over HTTP, against diffusers with the same recipe."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from skimage.metrics import peak_signal_noise_ratio as psnr

import dqc
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from tests.support.manual import ROOT
from tests.support.omni_pipelines import qwen_image, short_attention_is_sparse
from tests.support.omni_server import served

EAGER, RECIPE = "--enforce-eager", "--diffusion-quantization-config"
BATCHING = "--max-num-seqs", 2, "--request-batch-max-wait-ms", 300
# Two share their steps and their seed, so that Omni batches them, and one has other steps.
CONCURRENT = [
    {"prompt": TOY_PROMPTS[0], "num_inference_steps": 6},
    {"prompt": TOY_PROMPTS[1], "num_inference_steps": 6},
    {"prompt": TOY_PROMPTS[2], "num_inference_steps": 4},
]
# BF16's rounding alone leaves 50 to 54 dB between the two programs.
ROUNDING_DB = 46
GUIDED = {"prompt": TOY_PROMPTS[0], "num_inference_steps": 12, "negative_prompt": "blurred", "true_cfg_scale": 3.0}


@pytest.fixture
def short_sparse(monkeypatch):
    """Here and in the server."""
    monkeypatch.setenv("OMNI_ON_CPU_SHORT_SPARSE", "1")
    short_attention_is_sparse(monkeypatch)


@pytest.fixture
def lora(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"base_model.model.transformer.single_transformer_blocks.{block}.proj_mlp.lora_{side}.weight": 0.15
        * torch.randn(shape, generator=generator)
        for block in range(4)
        for side, shape in (("A", (8, 128)), ("B", (512, 8)))
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["proj_mlp"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    return {"name": "style", "path": str(tmp_path), "scale": 1.0}


def checkpoint(folder, source=TOY_FLUX, **recipe):
    quantize_files(source, dqc.Recipe.of(recipe), folder / "checkpoint")
    return folder / "checkpoint"


def drawn(pipeline, side=64, **request):
    """In diffusers, the picture that `Server.picture` asks for."""
    arguments = {"prompt": TOY_PROMPTS[0], "num_inference_steps": 4} | request
    return np.asarray(pipeline(height=side, width=side, generator=torch.Generator().manual_seed(0), **arguments)[0][0])


def in_diffusers(model, recipe=None):
    return dqc.load(model, recipe, dtype=torch.bfloat16)


def all_at_once(server):
    with ThreadPoolExecutor(len(CONCURRENT)) as pool:
        return list(pool.map(lambda request: server.picture(**request), CONCURRENT))


def sparse_workers(server):
    """A picture of 64 tokens is one block, so only the log shows them."""
    return set(re.findall(r"Process (\d+) attends sparsely over 64 tokens", server.log.read_text()))


def assert_nearer(picture, expected, other):
    """`other` lacks what is being tested."""
    assert psnr(expected, picture) > max(ROUNDING_DB, psnr(other, picture) + 6)


def assert_styled(picture, pipeline, lora):
    unstyled, tensors = drawn(pipeline), load_file(f"{lora['path']}/adapter_model.safetensors")
    pipeline.load_lora_weights({name.removeprefix("base_model.model."): values for name, values in tensors.items()})
    assert_nearer(picture, drawn(pipeline), unstyled)


def test_the_manuals_recipe_compiled_with_a_lora_and_concurrent_requests(tmp_path, lora, short_sparse, monkeypatch):
    manual = (ROOT / "docs/vllm.md").read_text()
    (tmp_path / "fast.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", manual)[1])
    flags = shlex.split(re.search(rf"(?m)^vllm serve \S+ --omni ({RECIPE} .*fast.yaml.*)", manual)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMNI_ON_CPU_COMPILER", "aot_eager")  # The sweep has Inductor.
    with served(tmp_path, TOY_FLUX, *flags) as server:
        styled, pictures = server.picture(lora=lora), all_at_once(server)
        options = {"steps": 4, "arguments": {"height": 64, "width": 64}, "probes": 0, "dtype": "bfloat16"}
        report = dqc.compare(TOY_FLUX, [server.url, "fast.yaml"], TOY_PROMPTS[:1], local_files_only=True, **options)
    assert "Regional compilation applied" in server.log.read_text()
    assert len(sparse_workers(server)) == 1
    ours, plain = in_diffusers(TOY_FLUX, "fast.yaml"), in_diffusers(TOY_FLUX, "int8")
    for picture, request in zip(pictures, CONCURRENT, strict=True):
        assert_nearer(picture, drawn(ours, **request), drawn(plain, **request))
    over_http, in_process = report.candidates
    assert over_http.psnr.mean == pytest.approx(in_process.psnr.mean, abs=1)
    assert_styled(styled, ours, lora)


def test_a_trellis_checkpoint_with_every_speedup_on_two_workers(tmp_path, short_sparse):
    # These layers of the toy are one trellis ring wide, which two ranks cannot share.
    narrow = {glob: {"method": "int8", "rotation": 64} for glob in ("*.to_out.0", "*.to_add_out")}
    encoders = {name: {"method": "int8", "activations": "none"} for name in ("text_encoder", "text_encoder_2")}
    weights = {"method": "w4a8", "rotation": 64, "overrides": narrow, "components": encoders | {"vae": "int8"}}
    speedups = {"attention": "int8", "sparse_attention": 0.25, "step_cache": [0, 1, 3]}
    model = checkpoint(tmp_path, **weights, **speedups, wide_steps=[0])
    with served(tmp_path, model, EAGER, "--tensor-parallel-size", 2, *BATCHING) as server:
        with pytest.raises(HTTPError, match="400") as refusal:
            server.picture(num_inference_steps=2)
        assert b"step_cache lists step 3" in refusal.value.read()
        pictures = all_at_once(server)
    assert "of the text_encoder_2 unquantized" in server.log.read_text()
    assert len(sparse_workers(server)) == 2
    ours, plain = in_diffusers(model), in_diffusers(model, {"method": "none"} | dict.fromkeys(speedups, "none"))
    for picture, request in zip(pictures, CONCURRENT, strict=True):
        assert_nearer(picture, drawn(ours, **request), drawn(plain, **request))


@pytest.mark.sweep
def test_every_speedup_stays_in_inductor_with_batches_and_a_lora(tmp_path, lora, short_sparse):
    recipe = {"method": "int8", "wide_steps": [0], "step_cache": 0.5, "sparse_attention": 0.25}
    with served(tmp_path, TOY_FLUX, RECIPE, json.dumps({"method": "dqc", "recipe": recipe}), *BATCHING) as server:
        styled, pictures = server.picture(lora=lora), all_at_once(server)
    assert "recompile_limit" not in server.log.read_text()
    assert sparse_workers(server)
    ours, plain = in_diffusers(TOY_FLUX, recipe), in_diffusers(TOY_FLUX, "int8")
    for picture, request in zip(pictures, CONCURRENT, strict=True):
        assert_nearer(picture, drawn(ours, **request), drawn(plain, **request))
    assert_styled(styled, ours, lora)


@pytest.mark.sweep
def test_a_checkpoint_with_quantized_text_encoders(tmp_path):
    """Weight-only, since 4-bit activations would magnify the two programs' different BF16 rounding."""
    encoders = {"text_encoder": "int8", "text_encoder_2": "int8"}
    model = checkpoint(tmp_path, method="mxfp4", activations="none", components=encoders)
    with served(tmp_path, model, EAGER) as server:
        assert_nearer(server.picture(), drawn(in_diffusers(model)), drawn(in_diffusers(TOY_FLUX)))
    assert "of the text_encoder_2 unquantized" in server.log.read_text()


@pytest.mark.sweep
def test_the_step_cache_with_a_worker_for_each_branch_of_guidance(tmp_path):
    recipe = {"method": "none", "step_cache": 0.34}
    flags = RECIPE, json.dumps({"method": "dqc", "recipe": recipe}), "--cfg-parallel-size", 2
    with served(tmp_path, TOY_FLUX, EAGER, *flags) as server:
        picture = server.picture(**GUIDED)
    assert_nearer(picture, drawn(in_diffusers(TOY_FLUX, recipe), **GUIDED), drawn(in_diffusers(TOY_FLUX), **GUIDED))


@pytest.mark.sweep
def test_sparse_attention_and_the_step_cache_under_ulysses(tmp_path, short_sparse):
    qwen_image().save_pretrained(tmp_path / "qwen")
    model = checkpoint(tmp_path, tmp_path / "qwen", method="none", sparse_attention=0.1, step_cache=0.75)
    with served(tmp_path, model, EAGER, "--ulysses-degree", 2, "--dtype", "float32") as server:
        picture = server.picture(size="512x512")
    dense = dqc.load(model, {"method": "none", "sparse_attention": "none"})
    assert_nearer(picture, drawn(dqc.load(model), 512), drawn(dense, 512))


@pytest.mark.sweep
def test_sparse_attention_at_its_real_length_with_its_real_race(tmp_path):
    recipe = {"method": "none", "sparse_attention": 0.1}
    flags = RECIPE, json.dumps({"method": "dqc", "recipe": recipe}), "--dtype", "float32"
    with served(tmp_path, TOY_FLUX, EAGER, *flags) as server:
        picture = server.picture(size="512x512", num_inference_steps=2)
    assert not re.search("failed its check|runs as", server.log.read_text())
    pipelines = (dqc.load(TOY_FLUX, keys, dtype="float32") for keys in (recipe, None))
    sparse, dense = (drawn(pipeline, 512, num_inference_steps=2) for pipeline in pipelines)
    # A last bit can tip the choice of blocks, so the two need agree only in how far they move the picture.
    assert psnr(dense, picture) == pytest.approx(psnr(dense, sparse), abs=3)
