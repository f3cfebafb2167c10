"""The check against models of real hardware, which it must pass, and against faults that it must catch."""

import pytest
import torch

from dqc.backends import BACKENDS, Problem
from dqc.backends.base import Reference, rescale
from dqc.backends.check import Trial
from tests.support.models import SPECS

CPU = torch.device("cpu")


class Modelled(Reference):
    """A row-scaled backend whose sums of code products are `sums(inputs, weight)`."""

    def __init__(self, sums):
        self.sums = sums

    def linear(self, x, activations, weight, bias):
        inputs = activations.quantize(x)
        sums = self.sums(inputs.codes.float(), weight.codes.float())
        return rescale(sums, inputs.scales, weight.scales, bias, x.dtype)


def truncating_adder(group):
    """FP8 tensor cores with fast accumulation: `group` products and the sum keep 13 bits below the largest's first."""

    def truncate(values, largest):
        unit = (largest.clamp_min(1e-20).log2().floor() - 13).exp2()
        return (values / unit).trunc() * unit

    def sums(left, right):
        total = torch.zeros(len(left), len(right), 1)
        for a, b in zip(left.split(group, 1), right.split(group, 1), strict=True):
            terms = torch.cat([a[:, None] * b, total], -1)
            total = truncate(terms, terms.abs().amax(-1, keepdim=True)).sum(-1, keepdim=True)
            total = truncate(total, total.abs())
        return total[..., 0]

    return sums


def trial(name, columns, dtype=torch.bfloat16, channels=48):
    return Trial.of(Problem(SPECS[name], channels, columns, dtype, CPU, few_rows=True))


@pytest.mark.parametrize(("name", "columns", "group"), [("fp8", 3072, 32), ("fp8", 8192, 16), ("fp8-tensor", 8192, 32)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fast_fp8_accumulation_passes(name, columns, group, dtype):
    assert trial(name, columns, dtype).fault(Modelled(truncating_adder(group))) is None


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_emulation_passes_at_any_width(name, dtype):
    for columns in (1, 7, 32, 64, 128, 640, 3072):
        assert trial(name, columns, dtype, channels=130).fault(BACKENDS["dequantized"]) is None, columns


def test_emulation_passes_where_an_outlier_meets_a_zero_code():
    assert trial("int8-weight-only", 128, channels=4000).fault(BACKENDS["dequantized"]) is None


FAULTS = {
    "a scale 2% too large": lambda left, right: left @ right.T * 1.02,
    "a scale 2% too small": lambda left, right: left @ right.T * 0.98,
    "one channel's scale halved": lambda left, right: left @ torch.cat([right[:-1], right[-1:] / 2]).T,
    "one column dropped": lambda left, right: left[:, :-1] @ right[:, :-1].T,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["fp8", "fp8-tensor", "int8"])
@pytest.mark.parametrize("columns", [65, 3072, 8200])
def test_a_small_fault_is_caught_even_in_bf16(fault, name, columns):
    own = trial(name, columns)
    assert own.fault(Modelled(lambda left, right: left @ right.T)) is None
    assert "off by" in own.fault(Modelled(FAULTS[fault]))


def test_int8_sums_that_saturate_are_caught_though_random_ones_fit():
    assert "off by" in trial("int8", 3072).fault(Modelled(lambda a, b: (a @ b.T).clamp(-(2**23), 2**23)))


def test_running_out_of_memory_is_not_held_against_a_backend():
    def exhausted(left, right):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        trial("int8", 64).fault(Modelled(exhausted))
