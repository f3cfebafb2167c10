"""What decides an export: the recipe's fields, never the wording of a label or a reason."""

import json
import re
from dataclasses import replace
from fnmatch import fnmatchcase

import diffusers
import pytest
import torch

import dqc
from dqc.checkpoint.foreign.export import LayerKind
from dqc.checkpoint.foreign.layouts import LAYOUTS
from dqc.checkpoint.tensor_files import read_header
from dqc.loading import choices
from dqc.loading.file_to_file import quantize_files
from dqc.quant_methods import QuantSpec
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command
from tests.support.families import FAMILIES
from tests.support.mixtures import nucleus
from tests.support.models import relative_error


@pytest.fixture(scope="module")
def flux2(tmp_path_factory):
    FAMILIES["FLUX.2"].build().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rewording_labels_and_reasons_changes_no_file(layout, flux2, tmp_path, monkeypatch):
    def files(out):
        quantize_files(flux2, dqc.Recipe.of("fp8"), out, layout=layout)
        return {path.name: path.read_bytes() for path in out.iterdir()}

    def select_and_reword(*arguments):
        chosen = select(*arguments).items()
        return {part: {name: replace(one, why="modulation") for name, one in own.items()} for part, own in chosen}

    expected, select = files(tmp_path / "before"), choices.select
    monkeypatch.setattr(choices, "select", select_and_reword)
    monkeypatch.setattr(QuantSpec, "label", "nvfp4 static")
    monkeypatch.setattr(LayerKind, "__str__", lambda _: "nvfp4 static")
    assert files(tmp_path / "after") == expected


@pytest.mark.parametrize("layout", ["vllm-omni", "comfyui"])
@pytest.mark.parametrize(("granularity", "exit_code"), [("channel", 2), ("tensor", 0)])
def test_a_recipe_file_and_the_same_flags_give_the_same_answer(layout, granularity, exit_code, flux2, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(f"method: fp8\ngranularity: {granularity}\n")
    from_file, from_flags = (
        dqc_command("quantize", flux2, "--format", layout, "--dry-run", "--json", *flags)
        for flags in (["--recipe", recipe], ["-m", "fp8", "--granularity", granularity])
    )
    assert (from_file.exit_code, from_file.output) == (exit_code, from_flags.output)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"method": "fp8", "attention": "int8"}, "attention"),
        ({"method": "fp8", "step_cache": 0.5}, "step.cache"),
        ({"method": "mxfp8", "wide_steps": [0]}, "wide steps"),
        ({"method": "w3a8"}, "cannot hold w3a8"),
    ],
)
def test_what_only_dqc_runs_is_refused(layout, recipe, message, flux2):
    with pytest.raises(dqc.DqcError, match=message):
        quantize_files(flux2, dqc.Recipe.of(recipe), None, layout=layout)


def test_an_autoencoder_is_exported_without_the_rewrites_unless_they_are_asked_for(tmp_path):
    diffusers.AutoencoderKL(block_out_channels=(32,)).save_pretrained(vae := tmp_path / "vae")
    plan = quantize_files(vae, dqc.Recipe.of("int8"), tmp_path / "out", layout="compressed-tensors")
    assert {len(row.shape) for row in plan if row.spec} == {2}
    assert "fuse_convolutions" not in (tmp_path / "out" / "config.json").read_text()
    asked = dqc.Recipe.of({"method": "int8", "fuse_convolutions": True})
    with pytest.raises(dqc.DqcError, match="cannot hold fuse_convolutions"):
        quantize_files(vae, asked, None, layout="compressed-tensors")


def test_a_pipelines_autoencoder_is_refused_for_being_no_denoiser():
    recipe = dqc.Recipe.of({"method": "int8", "components": {"vae": "int8"}})
    with pytest.raises(dqc.DqcError, match="quantize only the denoiser"):
        quantize_files(TOY_FLUX, recipe, None, layout="compressed-tensors")


def test_grouped_experts_stay_unquantized_and_the_plan_says_so(tmp_path):
    (model := nucleus()).save_pretrained(tmp_path / "model")
    plan = quantize_files(tmp_path / "model", dqc.Recipe.of("fp8"), tmp_path / "out", layout="compressed-tensors")
    experts = {row.name: row for row in plan if len(row.shape) == 3}
    assert {(row.spec, row.why) for row in experts.values()} == {(None, "compressed-tensors holds no grouped experts")}
    loaded = dqc.load(tmp_path / "out")
    assert all(torch.equal(loaded.get_parameter(name), model.get_parameter(name)) for name in experts)


@pytest.mark.parametrize("layout", ["modelopt", "comfyui"])
def test_gptq_is_left_to_the_layers_that_keep_their_own_scale(layout, flux2):
    plan = quantize_files(flux2, dqc.Recipe.of({"method": "nvfp4", "gptq": True}), None, layout=layout)
    rows = {row.name.removeprefix("transformer_blocks.0.attn."): row for row in plan}
    assert (rows["to_k"].spec.gptq, rows["to_out.0"].spec.gptq) == (False, True)
    assert "no GPTQ" in rows["to_k"].why


def test_layers_that_vllm_fuses_share_nvfp4s_tensor_scale(tmp_path):
    """vLLM runs a fused layer under the largest of its parts' scales, and leaves their codes as they are."""
    model = FAMILIES["Wan 2.1"].build()
    model.blocks[0].attn1.to_k.weight.mul_(5)
    model.save_pretrained(tmp_path / "model")
    recipe = dqc.Recipe.of({"method": "nvfp4", "activations": "none"})
    quantize_files(tmp_path / "model", recipe, tmp_path / "out", layout="modelopt")
    ours, theirs = model.blocks[0].attn1, dqc.load(tmp_path / "out").blocks[0].attn1
    assert len({float(layer.fields["weight_scale_2"]) for layer in (theirs.to_q, theirs.to_k, theirs.to_v)}) == 1
    assert relative_error(theirs.to_q.dequantize(), ours.to_q.weight) < 0.12


def test_vllm_and_sglang_both_read_modelopts_ignore_list_as_meant(tmp_path):
    """FLUX.1's dual-stream names are parts of its single-stream ones, which are quantized."""
    FAMILIES["FLUX.1"].build().save_pretrained(tmp_path / "model")
    recipe = dqc.Recipe.of({"method": "nvfp4", "activations": "none"})
    plan = quantize_files(tmp_path / "model", recipe, out := tmp_path / "out", layout="modelopt")
    entries = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    for row in plan:
        in_vllm = any(entry in row.name or fnmatchcase(row.name, entry) for entry in entries)
        in_sglang = any(re.fullmatch(".*".join(map(re.escape, entry.split("*"))), row.name) for entry in entries)
        assert in_vllm == in_sglang == (row.spec is None), row.name
    assert all(tensor.shape for tensor in read_header(next(out.glob("*.safetensors"))).values())


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("Qwen-Image", ["transformer_blocks.0.img_mod", "transformer_blocks.1.txt_mod"]),
        ("Wan 2.1", ["blocks.0.to_q", "blocks.0.to_out", "blocks.0.ffn.fc_in", "blocks.0.ffn.fc_out"]),
    ],
)
def test_unquantized_layers_are_also_listed_under_sglangs_names(family, names, tmp_path):
    FAMILIES[family].build().save_pretrained(tmp_path / "model")
    recipe = dqc.Recipe.of({"method": "fp8", "include": "*blocks.1.attn*"})
    plan = quantize_files(tmp_path / "model", recipe, tmp_path / "out", layout="modelopt")
    entries = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["ignore"]
    assert set(names) <= set(entries)
    assert not any(entry in row.name for row in plan if row.spec for entry in entries)
