import copy

import accelerate
import diffusers
import pytest
import torch
from torch import nn

import dqc
from dqc.checkpoint.source import Source
from dqc.generation.calls import Recording
from dqc.layers import QuantExperts, QuantLayer
from dqc.loading.file_to_file import quantize_files
from dqc.models.classes import build_on_meta
from dqc.planning import convert
from dqc.planning.description import describe
from dqc.planning.recipe import METHOD_NAMES
from dqc.planning.selection import chosen_layers, select
from dqc.tools.runs.layer_errors import LayerProbe
from dqc.tools.runs.models import StoredModel
from dqc.tools.tune.sensitivity import measure
from tests.support.mixtures import EXPERTS, TEXT_MIXTURES, nucleus, nucleus_inputs, run_nucleus, text_mixture
from tests.support.models import EVERY_TECHNIQUE, RECIPES, quantized, relative_error

CPU = torch.device("cpu")
EVERY_RECIPE = {name: name for name in METHOD_NAMES if name != "none"} | RECIPES
ONLY_EXPERTS = {"method": "int8", "include": "*.experts.*"}
TOKENS = torch.arange(3, 12)[None]


@pytest.fixture(autouse=True)
def _nothing_is_dequantized(monkeypatch):
    monkeypatch.setattr("dqc.models.experts.warn_once", pytest.fail)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nucleus")
    nucleus(num_layers=1).save_pretrained(folder)
    return folder


class Experts(nn.Module):
    def __init__(self, weight, is_transposed):
        super().__init__()
        self.is_transposed, self.stack = is_transposed, nn.Parameter(weight.mT.clone() if is_transposed else weight)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("recipe", EVERY_RECIPE.values(), ids=EVERY_RECIPE)
def test_each_expert_computes_its_rows_of_one_quantized_linear_layer(recipe, is_transposed, monkeypatch):
    monkeypatch.setattr("dqc.layers.weight_pieces.CPU_PIECE", 64 * 50)  # Pieces and blocks straddle the experts.
    weight, rows, linear = torch.randn(4, 72, 64), torch.randn(12, 64), nn.Linear(64, 4 * 72, bias=False)
    linear.weight.copy_(weight.flatten(0, 1))
    oracle = quantized(linear, recipe, backend="reference")
    layer = quantized(Experts(weight, is_transposed), recipe, backend="reference").stack
    result = layer(rows, torch.tensor([3, 3, 4, 10]))
    for expert, own in ((0, slice(0, 3)), (2, slice(3, 4)), (3, slice(4, 10))):
        torch.testing.assert_close(result[own], oracle(rows[own]).unflatten(1, (4, 72))[:, expert])
    assert not result[10:].any()
    assert torch.equal(layer.weight.mT if is_transposed else layer.weight, oracle.dequantize().view(4, 72, 64))


@pytest.mark.parametrize("method", [name for name in METHOD_NAMES if name != "none"])
def test_in_memory_while_loading_file_to_file_and_reloaded_agree(method, source, tmp_path):
    model, recipe = nucleus(num_layers=1), ONLY_EXPERTS | {"method": method}
    unquantized = run_nucleus(model)
    dqc.quantize(model, recipe)
    assert 0 < relative_error(run_nucleus(model), unquantized) < (0.03 if method.endswith(("fp8", "int8")) else 0.2)
    dqc.save(model, tmp_path / "saved")
    quantize_files(source, dqc.Recipe.of(recipe), tmp_path / "streamed")
    for loaded in (dqc.load(source, recipe), dqc.load(tmp_path / "saved"), dqc.load(tmp_path / "streamed")):
        assert torch.equal(run_nucleus(loaded), run_nucleus(model))


def test_an_export_leaves_the_experts_unquantized(source, tmp_path):
    plan = quantize_files(source, dqc.Recipe.of("fp8"), tmp_path / "out", layout="compressed-tensors")
    assert [row.method for row in plan if row.role == "experts"] == ["none", "none"]


def test_nucleus_at_real_size_halves_and_keeps_its_routers():
    model, recipe = build_on_meta(diffusers.NucleusMoEImageTransformer2DModel, {}, torch.bfloat16), dqc.Recipe.of("fp8")
    selection = select(recipe, {"": recipe}, {"": model})
    for _, name, spec in chosen_layers(selection):
        convert.install(model, name, spec)
    plan = describe({"": model}, selection)
    assert plan.bytes / plan.source_bytes < 0.51
    routers = [row for row in plan if row.name.endswith("img_mlp.gate")]
    assert {(row.role, row.method) for row in routers} == {("router", "none")}
    assert sum(row.role == "experts" and row.method == "fp8" for row in plan) == 2 * len(routers)


def test_a_router_is_quantized_only_by_its_exact_name():
    router = "transformer_blocks.0.img_mlp.gate"
    plan = dqc.quantize(nucleus(), {"method": "int8", "include": ["*", router]})
    assert [row.name for row in plan if row.role == "router" and row.spec] == [router]


@pytest.mark.parametrize("use_grouped_mm", [False, True])
def test_one_projection_can_stay_unquantized(use_grouped_mm):
    model = nucleus(use_grouped_mm=use_grouped_mm)
    unquantized = run_nucleus(model)
    dqc.quantize(model, ONLY_EXPERTS | {"ignore": "*.down_proj"})
    assert isinstance(model.get_submodule(EXPERTS).down_proj, nn.Parameter)
    assert 0 < relative_error(run_nucleus(model), unquantized) < 0.01


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_blocks_compile_whole_and_updates_reach_them(backend):
    model, other = nucleus(), nucleus()
    other.get_submodule(EXPERTS).gate_up_proj.normal_()
    update = copy.deepcopy(other.state_dict())
    for own in (model, other):
        dqc.quantize(own, "int8")
    expected = [run_nucleus(model, width=width) for width in (4, 6)]
    stats = dqc.compile_blocks(model, backend=backend, fullgraph=True)
    for width, eager in zip((4, 6), expected, strict=True):
        assert relative_error(run_nucleus(model, width=width), eager) < 1e-3
    dqc.update_weights(model, update)
    assert (
        relative_error(run_nucleus(model), run_nucleus(other)) < 1e-3 < relative_error(run_nucleus(model), expected[0])
    )
    assert stats.graphs == 1


@pytest.mark.parametrize("offload", ["sequential", "leaf_level", "block_level"])
def test_offloading_and_copying_leave_the_output_as_it_is(offload):
    model = nucleus()
    dqc.quantize(model, "mxfp4")
    expected, model = run_nucleus(model), copy.deepcopy(model)
    if offload == "sequential":
        accelerate.cpu_offload(model, CPU)
    else:
        model.enable_group_offload(CPU, offload_type=offload, num_blocks_per_group=1)
    assert torch.equal(run_nucleus(model), expected)


def test_calibration_fits_the_experts_and_leaves_ignored_ones_as_parameters(tmp_path):
    model = nucleus()
    recipe = {"method": "mxfp4", "include": "*.experts.*", "ignore": "*.0.*"} | EVERY_TECHNIQUE
    plan = dqc.quantize(model, recipe, inputs=[nucleus_inputs(seed, 16) for seed in range(4)])
    assert [row.spec.is_calibrated for row in plan if row.spec] == [True, True]
    assert isinstance(model.transformer_blocks[0].img_mlp.experts.down_proj, nn.Parameter)
    dqc.quantize(plain := nucleus(), {key: value for key, value in recipe.items() if key not in EVERY_TECHNIQUE})
    unquantized = run_nucleus(nucleus(), width=16)
    assert relative_error(run_nucleus(model, width=16), unquantized) < relative_error(
        run_nucleus(plain, width=16), unquantized
    )
    dqc.save(model, tmp_path / "out")
    assert torch.equal(run_nucleus(dqc.load(tmp_path / "out")), run_nucleus(model))


def test_compare_and_tune_measure_the_experts(source):
    model = dqc.load(source, ONLY_EXPERTS | {"overrides": {"*.down_proj": "mxfp4"}})
    with (probe := LayerProbe(model)).listening():
        run_nucleus(model)
    coarse, fine = probe.errors(StoredModel("reference", Source.open(source)))
    assert 0 < fine.relative_l2 < 0.02 < coarse.relative_l2 < 0.3
    with Recording() as recording:
        sensitivities = measure("", dqc.load(source), model, [recording.add((), nucleus_inputs())] * 4, 0)
    assert 0 < sensitivities[fine.name] < sensitivities[coarse.name]


def test_gradients_are_those_of_the_dequantized_experts():
    layer = quantized(Experts(torch.randn(2, 8, 32), is_transposed=True), "int8").stack
    rows, direction = torch.randn(2, 3, 32, requires_grad=True), torch.randn(2, 3, 8)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(torch.bmm(rows, layer), rows, direction)
    torch.testing.assert_close(gradient, direction @ layer.dequantize().mT)


def test_an_expert_may_get_no_tokens():
    layer = quantized(Experts(torch.randn(2, 8, 32), is_transposed=False), "int8").stack
    assert nn.functional.linear(torch.empty(0, 32), layer[1]).shape == (0, 8)


def test_fp16_keeps_huge_inputs_and_passes_infinite_ones_on():
    weight, rows = torch.randn(2, 16, 256) / 200, (torch.randn(4, 256).sign() * 60_000).half()
    layer = quantized(Experts(weight, False).half(), RECIPES["int8-weight-only"]).stack
    rows[3, 0] = torch.inf
    result = layer(rows, torch.tensor([3, 4]))
    assert relative_error(result[:3], rows[:3].float() @ weight[0].T) < 0.02
    assert not result[3].isfinite().any()


def test_any_other_use_gets_the_dequantized_weight_and_a_warning(monkeypatch):
    monkeypatch.setattr("dqc.models.experts.warn_once", (warned := []).append)
    layer, rows = quantized(Experts(torch.randn(2, 8, 32), False), "int8").stack, torch.randn(3, 8)
    assert torch.equal(rows @ layer[1], rows @ layer.dequantize()[1])
    assert torch.equal(torch.einsum("eoi->i", layer), torch.einsum("eoi->i", layer.dequantize()))
    assert torch.equal(layer[1].double(), layer.dequantize()[1].double())
    assert len(warned) == 3


@pytest.mark.parametrize("kind", TEXT_MIXTURES)
def test_transformers_mixtures_agree_in_memory_while_loading_and_reloaded(kind, tmp_path):
    model = text_mixture(kind)
    unquantized, stacks = model(TOKENS)[0], [name for name, weight in model.named_parameters() if weight.ndim == 3]
    model.save_pretrained(tmp_path / "source")
    recipe = {"method": "int8", "include": stacks}
    dqc.quantize(model, recipe)
    assert all(isinstance(model.get_submodule(name), QuantExperts) for name in stacks)
    assert 0 < relative_error(model(TOKENS)[0], unquantized) < 0.03
    dqc.save(model, tmp_path / "out")
    for loaded in (dqc.load(tmp_path / "source", recipe), dqc.load(tmp_path / "out")):
        torch.testing.assert_close(loaded(TOKENS)[0], model(TOKENS)[0])


@pytest.mark.parametrize("kind", TEXT_MIXTURES)
def test_a_weight_only_mixture_computes_what_its_dequantized_weights_do(kind):
    """Against the unquantized model, a token that goes to another expert would hide a small fault."""
    model, dense = text_mixture(kind), text_mixture(kind)
    stacks = [name for name, weight in model.named_parameters() if weight.ndim == 3]
    dqc.quantize(model, {"method": "int8", "activations": "none", "include": stacks})
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLayer):
            dense.get_parameter(layer.weight_name(name)).copy_(layer.dequantize())
    assert relative_error(model(TOKENS)[0], dense(TOKENS)[0]) < 1e-5


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_each_of_transformers_ways_to_run_experts_gives_the_same(kind):
    model = text_mixture(kind)
    dqc.quantize(model, {"method": "int8", "activations": "none"})
    expected = model(TOKENS)[0]
    for implementation in ("eager", "batched_mm", "grouped_mm"):
        model.set_experts_implementation(implementation)
        torch.testing.assert_close(model(TOKENS)[0], expected, atol=1e-4, rtol=1e-4)
