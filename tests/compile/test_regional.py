import copy
import inspect
import re
from unittest.mock import Mock

import pytest
import torch
from accelerate.hooks import ModelHook as AccelerateHook
from accelerate.hooks import add_hook_to_module
from diffusers.hooks import HookRegistry, ModelHook
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.utils import run_and_get_code

import dqc
from dqc.compile.regional import with_plain_layout
from dqc.errors import RunError
from tests.support.models import RECIPES, flux, quantized, relative_error, run_flux, unet

LAYERS = (
    *("*.to_q", "*.to_k", "*.to_v", "*.to_out.0"),
    *("*.add_q_proj", "*.add_k_proj", "*.add_v_proj", "*.to_add_out"),
    *("*.proj_mlp", "*blocks.*.proj_out"),
)
# One trace meets them all. The sweep traces each by itself, in every layer.
EVERY_RECIPE_AT_ONCE = {"method": "int8", "overrides": dict(zip(LAYERS, RECIPES.values(), strict=True))}
EACH_RECIPE = [pytest.param(recipe, id=name, marks=pytest.mark.sweep) for name, recipe in RECIPES.items()]


def quantized_flux(recipe="int8", **depths):
    model = flux(**depths)
    dqc.quantize(model, recipe)
    return model


@pytest.mark.parametrize("recipe", [pytest.param(EVERY_RECIPE_AT_ONCE, id="mixed"), *EACH_RECIPE])
@pytest.mark.oldest
@pytest.mark.slow
def test_one_unbroken_graph_for_each_kind_of_block_at_any_length(recipe):
    model, graphs = quantized_flux(recipe, dual=3, single=4), []
    sizes = [(16, 16), (35, 9), (300, 40)]
    expected = [run_flux(model, *size) for size in sizes]
    stats = dqc.compile_blocks(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert all(torch.equal(run_flux(model, *size), result) for size, result in zip(sizes, expected, strict=True))
    assert (len(graphs), stats.graphs, stats.blocks) == (2, 2, 7)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 2])
def test_dense_blocks_share_their_graphs_too(batch):
    model = flux(3, 3)
    stats = dqc.compile_blocks(model, backend="eager")
    run_flux(model, batch=batch)
    assert stats.graphs == 2


@pytest.mark.slow
@pytest.mark.oldest
def test_inductor_computes_what_eager_does():
    overrides = {"*.to_q": "fp8", "*.to_k": "mxfp8", "*.to_v": "mxfp4"}
    model = quantized_flux({"method": "int8", "overrides": overrides}, dual=0, single=2)
    expected = run_flux(model), run_flux(model, 33, 5)
    stats = dqc.compile_blocks(model, fullgraph=True)
    assert relative_error(run_flux(model), expected[0]) < 2e-3
    assert relative_error(run_flux(model, 33, 5), expected[1]) < 2e-3
    assert stats.graphs == 1
    assert stats.seconds > 0


@pytest.mark.slow
def test_inductor_gives_eagers_numbers_at_ragged_sizes():
    layers = [quantized(torch.nn.Linear(145, 131), recipe) for recipe in RECIPES.values()]

    def everything(x):
        return [result for layer in layers for result in (layer(x), layer.dequantize())]

    x = torch.randn(9, 145)
    torch.testing.assert_close(torch.compile(everything, fullgraph=True)(x), everything(x))


@pytest.mark.oldest
@pytest.mark.slow
def test_layers_that_share_an_input_quantize_it_once():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (torch.nn.Linear(64, 32) for _ in range(3))

        def forward(self, x):
            return self.q(x) * self.k(x) + self.v(x)

    model, x = torch.nn.Sequential(Block()), torch.randn(2, 9, 64)
    dqc.quantize(model, "int8", backend="cpu_int16,cpu_torch")
    expected = model(x)
    dqc.compile_blocks(model, fullgraph=True)
    result, (code,) = run_and_get_code(model, x)
    torch.testing.assert_close(result, expected)
    inputs = re.findall(r"= torch\.ops\.dqc\.cpu_int8_matmul\.default\((\w+)|extern_kernels\.mm\((\w+)", code)
    assert (len(inputs), len(set(inputs))) == (3, 1)


@pytest.mark.slow
def test_discovered_blocks_of_many_widths_all_compile():
    model, x = unet(), torch.randn(1, 3, 16, 16)
    dqc.quantize(model, "int8")
    expected = model(x, 3).sample
    stats = dqc.compile_blocks(model, backend="eager", fullgraph=True)
    assert torch.equal(model(x, 3).sample, expected)
    assert stats.graphs > 3


@pytest.mark.parametrize("hooks_first", [True, False])
@pytest.mark.oldest
def test_hooks_of_every_kind_stay_outside_the_graph(hooks_first):
    model, traced = quantized_flux(dual=0), []

    def note(module, *args, **kwargs):
        traced.append(torch.compiler.is_compiling())
        return args, kwargs

    def add_hooks():
        for block in model.single_transformer_blocks:
            ours, theirs = ModelHook(), AccelerateHook()
            ours.pre_forward = theirs.pre_forward = note
            block.register_forward_pre_hook(lambda module, args: note(module) and None)
            add_hook_to_module(block, theirs)
            HookRegistry.check_if_exists_or_initialize(block).register_hook(ours, "note")

    if hooks_first:
        add_hooks()
    stats = dqc.compile_blocks(model, backend="eager", fullgraph=True)
    if not hooks_first:
        add_hooks()
    run_flux(model)
    assert traced == [False] * 6
    assert stats.graphs == 1


def test_the_signature_class_and_state_dict_are_unchanged():
    model = quantized_flux()
    block = model.transformer_blocks[0]
    before = inspect.signature(block.forward), type(block), list(model.state_dict())
    dqc.compile_blocks(model, backend="eager")
    assert (inspect.signature(block.forward), type(block), list(model.state_dict())) == before


@pytest.mark.oldest
def test_a_deep_copy_runs_its_own_weights():
    model = quantized_flux(dual=0)
    changed = copy.deepcopy(model)
    stats = dqc.compile_blocks(model, backend="eager")
    before, twin = run_flux(model), copy.deepcopy(model)
    for own in (twin, changed):
        own.single_transformer_blocks[0].proj_out.weight_codes.neg_()
    assert torch.equal(run_flux(twin), run_flux(changed))
    assert not torch.equal(run_flux(twin), before)
    assert torch.equal(run_flux(model), before)
    assert stats.graphs == 1


@pytest.mark.oldest
def test_a_failure_while_setting_up_leaves_the_model_untouched():
    model = flux()
    with pytest.raises(dqc.DqcError, match="refused the options"):
        dqc.compile_blocks(model, mode="no-such-mode")
    model.single_transformer_blocks[1].forward = lambda *args: None
    with pytest.raises(dqc.DqcError, match="replaced the forward"):
        dqc.compile_blocks(model)
    assert sum("forward" in vars(module) for module in model.modules()) == 1


def test_compiling_twice_or_nothing_is_refused():
    model = flux()
    dqc.compile_blocks(model, backend="eager")
    with pytest.raises(dqc.DqcError, match="already compiled"):
        dqc.compile_blocks(model)
    with pytest.raises(dqc.DqcError, match="no repeated blocks"):
        dqc.compile_blocks(torch.nn.Linear(2, 2))


@pytest.mark.oldest
def test_a_compiler_failure_raises_and_no_setting_leaks():
    model, limit = flux(dual=0), torch._dynamo.config.recompile_limit
    dqc.compile_blocks(model, backend=lambda graph, inputs: 1 / 0)
    with pytest.raises(RunError, match="Compiling FluxSingleTransformerBlock failed: ZeroDivisionError: division by"):
        run_flux(model)
    assert torch._dynamo.config.recompile_limit == limit


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ValueError("at 7:0:\n" + "quoted source\n" * 200 + "no such type"), r"ValueError: at 7:0.*no such type\. To"),
        (InvalidCxxCompiler(), r"InvalidCxxCompiler: No working.*needs a C\+\+ compiler"),
    ],
)
@pytest.mark.oldest
def test_an_error_inside_inductor_keeps_its_cause(error, expected, monkeypatch):
    monkeypatch.setattr("torch._inductor.graph.GraphLowering.compile_to_module", Mock(side_effect=error))
    model = torch.nn.Sequential(Halves(), Halves())
    dqc.compile_blocks(model, options={"fx_graph_cache": False})
    with pytest.raises(RunError, match=expected) as raised:
        model(torch.zeros(8, 4))
    assert len(str(raised.value)) < 800
    assert raised.value.__cause__.inner_exception is error


class Halves(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x).relu()[x.shape[0] // 2 :]


@pytest.mark.oldest
def test_a_slice_from_the_block_before_is_neither_copied_nor_given_a_graph_of_its_own():
    model, x = torch.nn.Sequential(Halves(), Halves(), Halves()), torch.randn(64, 4)
    expected = model(x)
    stats = dqc.compile_blocks(model, backend="eager")
    assert torch.equal(model(x), expected)
    assert stats.graphs == 1
    assert with_plain_layout(x[8:]).data_ptr() == x[8:].data_ptr()
    for awkward in (x[:, 1:], x.view(-1)[1:], torch.view_as_complex(x.view(-1, 2))[8:].conj()):
        plain = with_plain_layout(awkward)
        assert (plain.storage_offset(), plain.is_contiguous(), torch.equal(plain, awkward)) == (0, True, True)


@pytest.mark.oldest
@pytest.mark.slow
def test_a_layer_that_meets_an_unexpected_dtype_chooses_without_a_graph_break():
    model = quantized_flux("fp8", dual=0)
    stats = dqc.compile_blocks(model, backend="eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        first, graphs = run_flux(model), stats.graphs
        assert torch.equal(run_flux(model), first)
    assert stats.graphs == graphs
