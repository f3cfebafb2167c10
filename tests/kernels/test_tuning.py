"""Tunings and remembered launches, with the compiler and the clock stood in for."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dqc
from tests.support.models import quantized
from tests.support.simulated_card import simulated_card

pytest.importorskip("triton")
from dqc.kernels.gpu import launch, scaled_matmul, tiling
from dqc.layers.tuning import tune_kernels

CARD = launch.Card("stand-in", 90, 132, 227 << 10)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """A tiling is the faster the nearer its height is to the count of rows."""
    seen = SimpleNamespace(bound=[], timed=[], launched=[], is_timing=False)

    def bind(kernel, grid, arguments, constants):
        seen.bound.append(kernel.fn.__name__)
        return lambda *given: seen.launched.append(constants.get("ROWS")) or constants.get("ROWS")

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


def multiply(rows, offset=0):
    codes, one = torch.zeros(offset + 32 * 16, dtype=torch.int8)[offset:].view(32, 16), torch.ones(1, 1)
    scaled_matmul.triton_scaled_matmul(codes.new_zeros(rows, 16), one, codes, one, None, torch.float16)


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
    for module in ("linear", "tuning"):  # The stand-in kernels compute nothing, so they could pass no check.
        monkeypatch.setattr(f"dqc.layers.{module}.choose", lambda problem, pin: backend)
    with simulated_card():
        tune_kernels(SimpleNamespace(device=torch.device("cuda", 0), components={"transformer": layer}))
        assert driver.timed
        driver.timed.clear()
        for rows in (1, 2, 16, 17, 77, 4096, 4608, 40_000):
            layer.cuda()(torch.zeros(rows, 16, dtype=torch.float16, device="cuda"))
    assert driver.timed == []
