"""The Gluon kernel's pipeline, which is written by hand. The executor lands each copy and product as late as it may."""

import pytest
import torch

from tests.support.ptx import executing_ptx

pytest.importorskip("triton")
from dqc.kernels.gpu import overlapped_matmul
from dqc.kernels.gpu.scaled_matmul import DEPTH_STEP

STAGES = overlapped_matmul.STAGES.value


@pytest.mark.parametrize(("rows", "channels"), [(1, 16), (200, 272)], ids=["one tile", "three tiles a program"])
@pytest.mark.parametrize("steps", [1, 2, STAGES, 2 * STAGES + 1])
def test_every_step_waits_for_its_own_data_and_no_buffer_is_refilled_early(rows, channels, steps):
    depth, scale = steps * DEPTH_STEP - 16, torch.ones(1, 1)
    left, right = (torch.randint(-127, 128, (count, depth), dtype=torch.int8) for count in (rows, channels))
    with executing_ptx(90, reverse_warps=steps % 2 == 0) as launches:
        product = overlapped_matmul.gluon_overlapped_matmul(left, scale, right, scale, None, torch.bfloat16)
    assert [launch.name for launch in launches] == ["_overlapped_matmul"]
    assert torch.equal(product, (left.float() @ right.float().T).bfloat16())
