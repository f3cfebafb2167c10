"""What only a GPU can show. `make gpu-check` runs these."""

import json
from dataclasses import replace

import pytest
import torch

import dqc
from dqc.backends import BACKENDS, Problem, attention
from dqc.backends.attention.problem import AttentionProblem, Masking
from dqc.backends.attention.problem import fault as attention_fault
from dqc.backends.check import Trial
from dqc.generation.copy_lane import CopyLane
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS, TOY_STEPS
from tests.support.cli import TOY_FLAGS, dqc_command
from tests.support.models import RECIPES, SPECS, paint, relative_error, toy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = torch.device("cuda")


@pytest.mark.parametrize("method", [None, "int8", "nvfp4"])
def test_the_main_job_runs_compiled_on_fast_backends_that_all_pass_their_check(method, tmp_path, caplog):
    """One candidate a test, so that they compile side by side. None is the checkpoint."""
    made = dqc_command("quantize", TOY_FLUX, "-m", "fp8", "--device", "cuda", "-o", tmp_path / "fp8", "--debug")
    flags = "--device", "cuda", "--compile", *TOY_FLAGS, "--prompt", TOY_PROMPTS[0], "--offline", "--json", "--debug"
    compared = dqc_command("compare", TOY_FLUX, method or tmp_path / "fp8", *flags, "-o", tmp_path / "report")
    assert (made.exit_code, compared.exit_code) == (0, 0), made.stderr + compared.stderr
    assert "failed its check" not in caplog.text
    (candidate,) = json.loads(compared.stdout)["candidates"]
    assert not any(kernel.startswith("reference") for kernel in candidate["compiled"]["kernels"])
    assert candidate["psnr"]["mean"] > 25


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


@pytest.mark.parametrize("mode", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("dtype", "width", "masking", "is_causal"),
    [
        (torch.bfloat16, 128, None, False),
        (torch.bfloat16, 64, Masking(torch.bool, has_rows=False), False),
        (torch.float16, 64, None, True),
    ],
    ids=str,
)
def test_every_willing_attention_kernel_passes_the_check(mode, dtype, width, masking, is_causal):
    problem = AttentionProblem(mode, dtype, CUDA, width, width, masking, is_causal)
    if not (kernels := attention.contenders(problem)):
        pytest.skip("no kernel takes it on this card")
    faults = {kernel.name: attention_fault(problem, kernel) for kernel in kernels}
    assert not any(faults.values()), faults


@pytest.mark.parametrize("method", ["w3a8", "w4a8", "w5a8", "w6a8"])
def test_trellis_weights_decode_as_on_a_cpu(method):
    spec, x = dqc.Recipe.of(method).spec, torch.randn(40, 1000, dtype=torch.bfloat16, device=CUDA)
    weight = spec.weights.quantize(torch.randn(72, 1000, device=CUDA))
    problem, expected = (
        Problem(spec, 72, 1000, x.dtype, CUDA),
        BACKENDS["reference"].linear(x, spec.activations, weight, None),
    )
    assert torch.equal(
        weight.dequantize().cpu(), replace(weight, codes=weight.codes.cpu(), scales=weight.scales.cpu()).dequantize()
    )
    for backend in (backend for backend in BACKENDS.values() if backend.refusal(problem) is None):
        assert relative_error(backend.linear(x, spec.activations, weight, None), expected) < 0.01, backend.name


@pytest.mark.parametrize("offload", ["model", "block", "block:1MB"])
def test_offloading_changes_no_pixel(offload):
    expected = paint(toy("int8", device=CUDA))
    assert torch.equal(paint(toy("int8", device=CUDA, offload=offload)), expected)


@pytest.mark.parametrize("late", ["computing", "copying"])
def test_streamed_blocks_are_right_whichever_stream_is_late(late, monkeypatch):
    expected, pipe = paint(toy("int8", device=CUDA)), toy("int8", device=CUDA, offload="block:500kB")
    send = CopyLane.send

    def send_late(lane, sources):
        with torch.cuda.stream(lane._stream if late == "copying" else None):
            torch.cuda._sleep(10**7)  # Cycles.
        return send(lane, sources)

    monkeypatch.setattr(CopyLane, "send", send_late)
    assert torch.equal(paint(pipe), expected)
    dqc.compile_blocks(pipe, backend="eager")
    assert relative_error(paint(pipe), expected) < 0.03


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
