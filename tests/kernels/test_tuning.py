"""Tunings and remembered launches, with the clock, and mostly the compiler, stood in for."""

import shutil
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dqc
from dqc.kernels import probation
from tests.support.models import quantized
from tests.support.ptx import executing_ptx
from tests.support.simulated_card import simulated_card

pytest.importorskip("triton")
from dqc.kernels.gpu import launch, scaled_matmul, tiling
from dqc.serving.warm_up import tune_kernels

CARD = launch.Card("stand-in", 90, 132, 227 << 10)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """A tiling is the faster the nearer its height is to the count of rows. `faults` are called, by that height."""
    seen = SimpleNamespace(bound=[], timed=[], launched=[], is_timing=False, faults={})

    def bind(kernel, grid, arguments, constants):
        seen.bound.append(kernel.fn.__name__)

        def call(*given):
            height = constants.get("ROWS")
            seen.launched.append(height)
            if height in seen.faults:
                seen.faults[height]()
            return height

        return call

    def seconds(call, arguments):
        assert not seen.is_timing, "two threads time at once"
        seen.is_timing = True
        time.sleep(0.001)
        seen.timed.append(arguments[1])
        seen.is_timing = False
        return abs(call(*arguments) - arguments[1])

    def restart():
        monkeypatch.setattr(launch, "_calls", {})
        monkeypatch.setattr(tiling, "_tunings", {})
        seen.timed.clear()

    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    monkeypatch.setattr(launch, "_cards", defaultdict(lambda: CARD))
    monkeypatch.setattr(launch, "bind", bind)
    monkeypatch.setattr(tiling, "seconds", seconds)
    seen.restart = restart
    restart()
    return seen


def multiply(rows, offset=0, device=None):
    codes = torch.zeros(offset + 32 * 16, dtype=torch.int8, device=device)[offset:].view(32, 16)
    scale = torch.ones(1, 1, device=device)
    scaled_matmul.triton_scaled_matmul(codes.new_zeros(rows, 16), scale, codes, scale, None, torch.float16)


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def test_the_fastest_tiling_is_kept_on_disk_for_its_whole_size_class(driver):
    multiply(250)
    assert (driver.launched[-1], len(driver.timed)) == (256, len(scaled_matmul.TILINGS))
    driver.restart()
    multiply(129)
    assert (driver.launched[-1], driver.timed) == (256, [])
    multiply(60)
    assert driver.launched[-1] == 64


def test_threads_that_meet_new_sizes_together_tune_each_once_and_one_at_a_time(driver):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(multiply, [20, 21, 100, 101, 1000, 1001] * 8))
    assert len(driver.timed) == 3 * len(scaled_matmul.TILINGS)


def test_a_call_is_bound_again_only_for_arguments_that_triton_would_tell_apart(driver):
    multiply(20)
    driver.bound.clear()
    multiply(20)
    assert driver.bound == []
    multiply(20, offset=4)
    assert driver.bound == ["_scaled_matmul"]


def test_forbidding_recompiles_forbids_tuning_but_not_a_tuned_class(driver):
    multiply(100)
    with torch._dynamo.config.patch(error_on_recompile=True):
        multiply(101)
        with pytest.raises(dqc.DqcError, match=r"tuned for 300 rows.*warm_up"):
            multiply(300)


@pytest.mark.parametrize("recipe", ["int8", {"method": "mxfp4", "activations": "none"}], ids=["int8", "weight-only"])
def test_after_tuning_a_pipeline_no_count_of_rows_is_timed(driver, monkeypatch, recipe):
    backend = dqc.backends.BACKENDS["triton_int8" if recipe == "int8" else "triton_unpacking"]
    layer = quantized(nn.Linear(16, 16).half(), recipe)
    for module in (
        "layers.linear",
        "serving.warm_up",
    ):  # The stand-in kernels compute nothing, so they could pass no check.
        monkeypatch.setattr(f"dqc.{module}.choose", lambda problem, pin: backend)
    with simulated_card():
        tune_kernels(SimpleNamespace(device=torch.device("cuda", 0), components={"transformer": layer}))
        assert driver.timed
        driver.timed.clear()
        for rows in (1, 2, 16, 17, 77, 4096, 4608, 40_000):
            layer.cuda()(torch.zeros(rows, 16, dtype=torch.float16, device="cuda"))
    assert driver.timed == []


def test_a_tiling_that_poisons_the_device_costs_one_start(driver, monkeypatch, caplog):
    illegal_address = raising(torch.AcceleratorError("CUDA error: an illegal memory access was encountered"))
    with simulated_card(), monkeypatch.context() as first_start:
        driver.faults[256] = lambda: first_start.setattr("torch.accelerator.synchronize", illegal_address)
        with pytest.raises(dqc.DqcError, match=r"tiles of 256×128 left cuda:0 unusable"):
            multiply(250, device="cuda")
    driver.restart()
    driver.launched.clear()
    with simulated_card():
        multiply(250, device="cuda")
        multiply(1000, device="cuda")
    assert set(driver.launched) == {64, 128}
    assert "tiles of 256×128 is left out: an earlier start hung or crashed" in caplog.text


def test_a_tiling_that_hangs_costs_one_start_and_blames_no_backend(driver, tmp_path, monkeypatch):
    """A process that is killed leaves the cache as it is at that moment."""
    left_behind = tmp_path.with_name(f"{tmp_path.name}-killed")
    driver.faults[256] = lambda: shutil.copytree(tmp_path, left_behind, dirs_exist_ok=True)

    def start():
        return probation.fault_of("backend", torch.device("cuda", 0), lambda: multiply(100, device="cuda"))

    with simulated_card():
        start()
        monkeypatch.setenv("DQC_CACHE", str(left_behind))
        driver.restart()
        driver.launched.clear()
        assert start() is None
    assert driver.launched == [128]


def test_a_tiling_that_raised_is_left_out_and_tried_again_at_the_next_start(driver, caplog):
    driver.faults[256] = raising(RuntimeError("ptxas was killed"))
    with simulated_card():
        multiply(250, device="cuda")
        assert driver.launched[-1] == 128
        assert "ptxas was killed" in caplog.text
        driver.faults.clear()
        driver.restart()
        multiply(250, device="cuda")
    assert driver.launched[-1] == 256


@pytest.mark.parametrize(
    ("error", "reported"),
    [
        (RuntimeError("Failed to find C compiler."), dqc.DqcError),
        (torch.OutOfMemoryError("CUDA out of memory."), torch.OutOfMemoryError),
    ],
)
def test_a_failure_of_every_tiling_is_not_remembered(driver, error, reported):
    driver.faults = dict.fromkeys((64, 128, 256), raising(error))
    with simulated_card():
        with pytest.raises(reported, match=str(error)):
            multiply(250, device="cuda")
        driver.faults.clear()
        multiply(250, device="cuda")
    assert driver.launched[-1] == 256


@pytest.mark.parametrize("software", ["triton", "driver"])
def test_an_upgrade_is_tuned_anew(driver, monkeypatch, software):
    with simulated_card():
        multiply(250, device="cuda")
        monkeypatch.setattr(f"dqc.kernels.probation.{software}_version", lambda: "999")
        driver.restart()
        multiply(250, device="cuda")
    assert len(driver.timed) == len(scaled_matmul.TILINGS)


def test_a_start_that_is_killed_while_compiling_blames_no_kernel(monkeypatch, tmp_path):
    marks = []

    def count_marks(*arguments, **options):
        marks.append(len(list(tmp_path.glob("probation/*.entry"))))

    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    monkeypatch.setattr(scaled_matmul._scaled_matmul, "pre_run_hooks", [count_marks])
    with simulated_card(triton=True):
        fault = probation.fault_of("kernel", torch.device("cuda", 0), lambda: count_marks(multiply(9, device="cuda")))
    assert fault is None
    assert marks == [0, 1], "none while compiling, and one while running"


@pytest.mark.slow
def test_the_tuner_runs_each_real_tiling_and_then_the_fastest(monkeypatch, tmp_path):
    left, right = (torch.randint(-127, 128, (count, 64), dtype=torch.int8) for count in (256, 128))
    times, scale = iter([2.0, 1.0]), torch.ones(1, 1)
    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    monkeypatch.setattr(tiling, "seconds", lambda call, arguments: call(*arguments) or next(times))
    with executing_ptx(89, tiling=None) as launches:
        product = scaled_matmul.triton_scaled_matmul(left, scale, right, scale, None, torch.float32)
    assert [launch.grid[0] for launch in launches] == [8, 2, 2]
    assert torch.equal(product, left.float() @ right.float().T)
