"""What only a GPU can show. `make gpu-check` runs these."""

import pytest
import torch

import dqc
from dqc.backends import BACKENDS, Problem
from dqc.backends.check import Trial
from dqc.tools.demo import TOY_STEPS
from tests.support.models import RECIPES, SPECS, paint, relative_error, toy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = torch.device("cuda")


@pytest.mark.parametrize("name", SPECS)
def test_every_willing_backend_passes_the_check(name):
    problem = Problem(SPECS[name], 1000, 3080, torch.bfloat16, CUDA)
    trial = Trial.of(problem)
    faults = {key: trial.fault(backend) for key, backend in BACKENDS.items() if backend.refusal(problem) is None}
    assert not any(faults.values()), faults


@pytest.mark.parametrize("name", SPECS)
def test_a_gpu_stores_the_same_bytes_as_a_cpu(name):
    weight = torch.randn(300, 1000) * (5 * torch.randn(300, 1)).exp()
    here, there = (SPECS[name].weights.quantize(weight.to(device)) for device in ("cpu", CUDA))
    assert torch.equal(there.codes.view(torch.uint8).cpu(), here.codes.view(torch.uint8))
    assert torch.equal(there.scales.cpu(), here.scales)


@pytest.mark.parametrize("backend", ["triton_int8", "triton_unpacking"])
def test_offsets_past_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("it needs 16 GB")
    spec, x = SPECS["int8"], torch.randn(2**19 + 64, 4096, dtype=torch.bfloat16, device=CUDA)
    weight = spec.weights.quantize(torch.randn(4096, 4096, device=CUDA))
    last = BACKENDS[backend].linear(x, spec.activations, weight, None)[-64:]
    assert relative_error(last, BACKENDS["reference"].linear(x[-64:], spec.activations, weight, None)) < 0.01


def test_pictures_match_the_cpus_eager_offloaded_and_compiled():
    expected = paint(toy(RECIPES["int8"]), steps=TOY_STEPS)
    pipe = toy(RECIPES["int8"], device=CUDA)
    eager = paint(pipe, steps=TOY_STEPS).cpu()
    assert relative_error(eager, expected) < 0.03
    pipe.enable_model_cpu_offload()
    assert torch.equal(paint(pipe, steps=TOY_STEPS).cpu(), eager)
    stats = dqc.compile_blocks(pipe, fullgraph=True)
    assert relative_error(paint(pipe, steps=TOY_STEPS).cpu(), expected) < 0.03
    assert stats.graphs == 2


def test_cuda_graphs_replay_the_compiled_picture():
    pipe = toy(RECIPES["int8"], device=CUDA)
    expected = paint(pipe, steps=TOY_STEPS)
    dqc.compile_blocks(pipe, cuda_graphs=True)
    for _ in range(3):  # Recording takes the first two.
        assert relative_error(paint(pipe, steps=TOY_STEPS), expected) < 0.03
