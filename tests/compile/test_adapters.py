import copy

import peft
import pytest
import torch
from torch import nn

import dqc
from tests.support.loras import write_lora
from tests.support.models import compile_single_blocks, paint, toy


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.ModuleDict({"q": nn.Linear(8, 8), "k": nn.Linear(8, 8)})

    def forward(self, x):
        self.last = self.attention["q"](x) * self.attention["k"](x)
        return self.last.tanh()


def add_adapter(model, name, seed, **options):
    torch.manual_seed(seed)
    options = {"r": 2, "lora_alpha": 1 + seed, "target_modules": ["q"], "init_lora_weights": False} | options
    peft.inject_adapter_in_model(peft.LoraConfig(**options), model, name)


def lora_layers(model):
    return [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]


@pytest.fixture
def twins():
    eager = nn.Sequential(Block(), Block())
    compiled = copy.deepcopy(eager)
    return eager, compiled, dqc.compile_blocks(compiled, backend="eager")


def test_a_hundred_adapters_loaded_and_unloaded_share_one_graph(twins):
    eager, compiled, stats = twins
    x, results, counts = torch.randn(3, 8), set(), set()
    for number in range(100):
        for model in (eager, compiled):
            add_adapter(model, f"customer-{number}", number)
        torch.testing.assert_close(result := compiled(x), eager(x))
        for layer in lora_layers(eager) + lora_layers(compiled):
            layer.delete_adapter(f"customer-{number}")
        assert torch.equal(compiled(x), eager(x))
        results.add(result.sum().item())
        counts.add(stats.graphs)
    assert (len(results), counts) == (100, {2})


def test_each_choice_among_several_adapters_gives_eagers_result(twins):
    eager, compiled, _ = twins
    x = torch.randn(3, 8)
    for model in (eager, compiled):
        add_adapter(model, "1", 1)
        add_adapter(model, "0", 2, r=4, target_modules=["q", "k"])
        add_adapter(model, "dora", 3, use_dora=True)
    changes = [lambda layer, names=names: layer.set_adapter(names) for names in (["1"], ["0", "1"], ["dora"], ["0"])]
    changes += [lambda layer: layer.scale_layer(0.5), lambda layer: layer.enable_adapters(False)]
    results = set()
    for change in changes:
        for layer in lora_layers(eager) + lora_layers(compiled):
            change(layer)
        torch.testing.assert_close(result := compiled(x), eager(x))
        torch.testing.assert_close(compiled[1].last, eager[1].last)
        results.add(result.sum().item())
    assert len(results) == len(changes)


@pytest.mark.slow
def test_a_pipeline_takes_a_new_adapter_without_compiling(tmp_path):
    files = [write_lora(tmp_path, seed) for seed in (1, 2)]
    pipe, eager = toy("int8"), toy("int8")
    stats = compile_single_blocks(pipe, fullgraph=True)
    pipe.load_lora_weights(files[0], adapter_name="first")
    first, stats.forbid_recompiles = paint(pipe), True
    pipe.unload_lora_weights()
    for own in (pipe, eager):
        own.load_lora_weights(files[1], adapter_name="second")
        own.set_adapters("second", 0.7)
    assert torch.equal(second := paint(pipe), paint(eager))
    assert not torch.equal(second, first)
