"""The parts of the nodes that need no ComfyUI."""

from itertools import pairwise
from types import SimpleNamespace

import diffusers
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dqc
from dqc.checkpoint.foreign.comfy_models import comfy_tensors
from dqc.checkpoint.maker_names import Rows
from dqc.errors import DqcError
from dqc.integrations.comfyui.configs import config_from_shapes
from dqc.integrations.comfyui.loading import find_models, load_denoiser
from dqc.integrations.comfyui.packed import ALIGNMENT, pack
from dqc.integrations.comfyui.patches import Patch, joined_factors
from dqc.integrations.comfyui.steps import SamplerRun
from dqc.integrations.comfyui.typed import typed_recipe
from dqc.models.classes import build_on_meta
from dqc.models.sampler import Sampler
from tests.support.comfyui_nodes import FAMILIES, write_original

CPU = torch.device("cpu")
DEPTHS = {"num_layers": 2, "num_attention_heads": 3}


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        (
            "FluxTransformer2DModel",
            {"num_single_layers": 1, "guidance_embeds": True, "in_channels": 384, "out_channels": 64},
        ),
        ("Flux2Transformer2DModel", {"num_single_layers": 3, "guidance_embeds": False, "joint_attention_dim": 7680}),
        ("QwenImageTransformer2DModel", {"use_additional_t_cond": True}),
        ("WanTransformer3DModel", {"in_channels": 48, "out_channels": 48, "ffn_dim": 96}),
        ("WanTransformer3DModel", {"image_dim": 1280, "added_kv_proj_dim": 384, "pos_embed_seq_len": 514}),
        ("WanVACETransformer3DModel", {"num_layers": 4, "vace_layers": [0, 2]}),
    ],
)
def test_a_config_is_read_from_the_shapes(class_name, config):
    def shapes_of(model):
        state, named = model.state_dict(), comfy_tensors(model).items()
        return {
            f"model.diffusion_model.{name}": (sum(p.stop - p.start for p in parts), *state[parts[0].name].shape[1:])
            for name, parts in named
        }

    shapes = shapes_of(build_on_meta(getattr(diffusers, class_name), DEPTHS | config))
    found = config_from_shapes(shapes)
    assert found.items() >= (DEPTHS | config | {"_class_name": class_name}).items()
    assert shapes_of(build_on_meta(getattr(diffusers, class_name), found)) == shapes
    assert config_from_shapes({name: shape for name, shape in shapes.items() if "blocks" in name}) is None


@pytest.mark.parametrize(
    ("recipe", "matmuls"),
    [
        ({"method": "int8"}, 1),
        ({"method": "mxfp4"}, 1),
        ({"method": "nvfp4"}, 3),
        ({"method": "int8", "ignore": ["1"], "overrides": {"2": "fp8"}}, 3),
    ],
)
def test_a_packed_weight_computes_what_its_parts_do(recipe, matmuls):
    layers, x = nn.Sequential(*(nn.Linear(64, rows, bias=False) for rows in (6, 10, 4))), torch.randn(5, 64)
    dqc.quantize(layers, recipe, backend="reference")
    parts = [Rows("1", 5, 10), Rows("1", 0, 5), Rows("0", 0, 6), Rows("2", 0, 4)]
    packing, storage = pack(parts, dict(layers.named_children()))
    bias = torch.randn(20)
    expected = torch.cat([layers[int(name)](x)[:, start:stop] for name, start, stop in parts], 1) + bias
    torch.testing.assert_close(packing.multiply(storage.clone(), x, bias), expected)
    dense = torch.cat([layers[int(name)].weight[start:stop].clone() for name, start, stop in parts])
    assert torch.equal(packing.dense(storage), dense)
    assert len(packing.matrices) == matmuls
    assert all(place.start % ALIGNMENT == 0 for matrix in packing.matrices for place in matrix.places.values())


def test_a_file_needs_no_config_and_gets_the_codes_of_dqc_load(tmp_path):
    (model := FAMILIES["flux"].build()).save_pretrained(tmp_path)
    file = write_original(model, tmp_path / "flux.safetensors")
    recipe = typed_recipe("attention: int8\nignore: [transformer.single_*]", "int8")
    denoiser = load_denoiser(file, recipe, CPU)
    attention = dqc.load(tmp_path, "int8").transformer_blocks[0].attn
    packing, storage = denoiser.packed["double_blocks.0.img_attn.qkv"]
    codes = torch.cat([layer.weight_codes for layer in (attention.to_q, attention.to_k, attention.to_v)])
    assert torch.equal(packing.matrices[0].fields(storage)["weight_codes"], codes)
    assert denoiser.speedups == {"attention": {"transformer_blocks.0.attn": "int8"}}
    original = load_file(file)
    assert {name: t.shape for name, t in denoiser.tensors.items()} == {name: t.shape for name, t in original.items()}
    plain = [name for name in original if name.removesuffix(".weight") not in denoiser.packed]
    assert "single_blocks.0.linear1.weight" in plain
    assert all(torch.equal(denoiser.tensors[name], original[name]) for name in plain)


def test_a_pipelines_denoisers_are_listed_and_not_its_other_parts(tmp_path):
    weights = "diffusion_pytorch_model-00001-of-00002.safetensors"
    files = ["a.safetensors", "wan/b.gguf", "old.ckpt", ".partial/c.safetensors", "pipe/model_index.json"]
    for folder in ("lone", "pipe/transformer", "pipe/transformer_2", "pipe/vae"):
        files += [f"{folder}/config.json", f"{folder}/{weights}"]
    for path in (tmp_path / name for name in [*files, "pipe/text_encoder/model.safetensors"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    names = ["a.safetensors", "lone", "pipe/transformer", "pipe/transformer_2", "wan/b.gguf"]
    assert find_models([tmp_path, tmp_path / "absent"]) == {name: tmp_path / name for name in names}


def test_loras_are_joined_with_their_strengths_alphas_and_places():
    def patch(strength, up, down, alpha=None, offset=None):
        return Patch(
            strength, SimpleNamespace(name="lora", weights=(up, down, alpha, None, None, None)), 1, offset, None
        )

    whole, rows, columns = ((torch.randn(n, 2), torch.randn(2, m)) for n, m in ((6, 8), (2, 8), (6, 3)))
    patches = [patch(0.5, *whole, alpha=8), patch(-1, *rows, offset=(0, 3, 2)), patch(2, *columns, offset=(1, 1, 3))]
    expected = 2 * torch.mm(*whole)
    expected[3:5] -= torch.mm(*rows)
    expected[:, 1:4] += 2 * torch.mm(*columns)
    down, up = joined_factors("layer", patches, (6, 8))
    torch.testing.assert_close(up @ down, expected)
    with pytest.raises(DqcError, match="A LoRA is 2×8 where layer is 6×8"):
        joined_factors("layer", [patch(1, *rows)], (6, 8))


def sample_euler(model, x, sigmas, **unused):
    for sigma, after in pairwise(sigmas):
        x = x + (x - model(x, sigma)) / sigma * (after - sigma)
    return x


def run_of(module, sigmas, monkeypatch):
    monkeypatch.setattr(sample_euler, "__module__", module)
    flow = SimpleNamespace(
        calculate_denoised=lambda sigma, output, x: x - sigma * output,
        noise_scaling=lambda sigma, noise, latent, _: latent.lerp(noise, sigma),
    )
    guider = SimpleNamespace(inner_model=SimpleNamespace(model_sampling=flow))
    return SamplerRun(SimpleNamespace(sampler_function=sample_euler, extra_options={}), guider, torch.tensor(sigmas))


def test_a_sampler_is_probed_for_its_weights(monkeypatch):
    sigmas = [1, 0.75, 0.625, 0.25]
    probed, expected = run_of("comfy.k_diffusion.sampling", sigmas, monkeypatch).weights, Sampler.euler(sigmas)
    assert probed.weights == pytest.approx(expected.weights)
    assert probed.sigmas == pytest.approx(expected.sigmas)
    assert probed.is_flow


def test_another_packs_sampler_has_its_steps_counted_but_is_refused_by_the_cache(monkeypatch):
    run, indexes = run_of("other_pack", [1, 0.75, 0.5, 0], monkeypatch), []
    for sigma in (0.9999, 0.9, 0.75, 0.6, 0.50001, 0.1, 0):
        run.next_timestep(torch.tensor([sigma]))
        indexes.append(run.step.index)
    assert indexes == [0, 0, 1, 1, 2, 2, 2]
    with pytest.raises(DqcError, match="cannot work with the sampler euler"):
        run.require_predictable("step_cache")


@pytest.mark.parametrize(
    ("text", "method", "label"),
    [
        ("", "int8", "int8"),
        ("# nothing\n", "none", "none"),
        ("\ufeffMethod: FP8\r\nstep-cache: 50%\r\n", "none", "fp8 + step cache"),
        ('{"method": "int8", "attention": "fp8"}', "int8", "int8 + fp8 attention"),
    ],
)
def test_a_typed_recipe_joins_the_chosen_method(text, method, label):
    assert typed_recipe(text, method).label == label


@pytest.mark.parametrize(
    ("text", "message"),
    [("method: fp8", "but the recipe says fp8"), ("recipe.yaml", "Paste a file's text"), ("a: [", "cannot be read")],
)
def test_a_faulty_recipe_is_refused(text, message):
    with pytest.raises(DqcError, match=message):
        typed_recipe(text, "int8")
