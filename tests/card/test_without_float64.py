"""A Mac's GPU has no float64, and under the torches that dqc supports, not all factorizations."""

import pytest
import torch
from torch import nn

import dqc
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from tests.support.models import EVERY_TECHNIQUE, structured_inputs
from tests.support.simulated_card import simulated_card

LACKS = (torch.float64, torch.complex128, "linalg_eigh", "linalg_qr", "linalg_svd", "linalg_lstsq", "frexp")
SMALL = {"height": 32, "width": 32, "max_sequence_length": 16}


def like_a_mac():
    """The capability is one that has no matmuls of its own for any format."""
    return simulated_card((7, 5), memory=30 * 10**6, lacks=LACKS)


def test_the_card_refuses_what_it_lacks():
    with like_a_mac():
        matrix = torch.eye(2, device="cuda")
        with pytest.raises(TypeError, match="float64"):
            matrix.double()
        with pytest.raises(NotImplementedError, match="linalg_qr"):
            torch.linalg.qr(matrix)


@pytest.mark.parametrize(
    "method", ["mxfp4", *(pytest.param(name, marks=pytest.mark.slow) for name in ("int8", "w4a8"))]
)
def test_calibration_gives_the_cpus_codes(method):
    def calibrated(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 32)).to(device)
        inputs = [{"input": call["input"].to(device)} for call in structured_inputs(64, count=4, rows=32)]
        dqc.quantize(model, {"method": method, "gptq": True, "smoothing": True, "low_rank": 4}, inputs=inputs)
        assert model[0].spec.is_calibrated
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    with like_a_mac():
        on_card = calibrated("cuda")
    torch.testing.assert_close(on_card, calibrated("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fp8", "nvfp4"])
def test_a_device_with_no_fp8_dtype_is_told_which_methods_need_none(method, flux_folder):
    with simulated_card((7, 5), memory=30 * 10**6, lacks=(torch.float8_e4m3fn,)):
        model = nn.Sequential(nn.Linear(64, 32)).to("cuda")
        with pytest.raises(dqc.DqcError, match="Use int8 or w4a8"):
            dqc.quantize(model, method)
        with pytest.raises(dqc.DqcError, match="Use int8 or w4a8"):
            dqc.load(flux_folder, method, device="cuda")
        dqc.quantize(model, "int8")


def test_a_loop_of_ones_own_may_keep_its_sigmas_on_the_device():
    request = dqc.Request()
    with like_a_mac(), dqc.denoising_step(0, 2, sigmas=torch.tensor([1, 0.5, 0], device="cuda"), request=request):
        assert request.step.samplers()[0].times.tolist() == [1, 0.5]


@pytest.mark.slow
def test_a_whole_comparison_runs_with_calibration_folding_and_the_step_cache(with_lpips):
    calibration = {"prompts": TOY_PROMPTS[:2], "steps": 1, "arguments": SMALL}
    calibrated = {"method": "mxfp4", "include": ["*blocks.0.attn.to_v"], "calibration": calibration} | EVERY_TECHNIQUE
    recipes = {"calibrated": calibrated, "cached": {"method": "int8", "step_cache": [0, 1, 3]}}
    with like_a_mac():
        report = dqc.compare(TOY_FLUX, recipes, TOY_PROMPTS[:1], steps=4, arguments=SMALL, device="cuda")
    assert [candidate.psnr.mean > 15 for candidate in report.candidates] == [True, True]
