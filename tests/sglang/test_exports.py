"""`--format modelopt` in SGLang's own methods. Their matmuls need a GPU, so this reads the weights that they loaded."""

import inspect

import pytest
import torch
from diffusers.quantizers.bfl.utils import dequantize_nvfp4
from torch import nn

import dqc
from dqc.calibration import CalibrationData
from dqc.io.cache import Cache
from dqc.loading.file_to_file import quantize_files
from tests.support import sglang_on_cpu as host

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("sglang")]
RECIPES = {"fp8": {"method": "fp8", "granularity": "tensor", "static_activations": True}, "nvfp4": "nvfp4"}


def export(family, recipe, folder, monkeypatch):
    """Only a pipeline can be calibrated from files, so the samples come from here."""
    model, calls = dqc.load(original := host.saved(family, folder / "original")), []
    bind = inspect.signature(model.forward).bind
    hook = model.register_forward_pre_hook(lambda _, a, k: calls.append(bind(*a, **k).arguments), with_kwargs=True)
    host.output(family, model)
    hook.remove()

    def calibrate(load_plan, *unused):
        return load_plan.choices.calibrated(lambda: CalibrationData(model, calls * 2), Cache(folder), "", True)

    monkeypatch.setattr("dqc.loading.to_memory._calibrate", calibrate)
    quantize_files(original, dqc.Recipe.of(recipe), folder / "out", layout="modelopt", dtype=torch.bfloat16)
    return folder / "out"


def held_weight(layer):
    if layer.weight.itemsize > 1:
        return layer.weight
    is_nvfp4 = layer.weight.dtype == torch.uint8
    heights = torch.tensor(getattr(layer, "output_partition_sizes", [len(layer.weight)]))
    scales = (layer.weight_scale_2 if is_nvfp4 else layer.weight_scale).flatten().repeat_interleave(heights)[:, None]
    return dequantize_nvfp4(layer.weight, layer.weight_scale, scales) if is_nvfp4 else layer.weight.float() * scales


def row_sums(weights):
    """Sorted, since the two libraries name and fuse their layers differently."""
    return torch.cat([weight.bfloat16().double().sum(1) for weight in weights]).sort().values


@pytest.mark.parametrize("family", host.FAMILIES)
@pytest.mark.parametrize("name", RECIPES)
def test_sglang_holds_every_weight_as_dqc_wrote_it(family, name, tmp_path, monkeypatch):
    from sglang.multimodal_gen.runtime.layers.linear import LinearBase
    from sglang.multimodal_gen.runtime.layers.quantization import modelopt_quant

    for method in (modelopt_quant.ModelOptFp8LinearMethod, modelopt_quant.ModelOptFp4LinearMethod):
        monkeypatch.setattr(method, "process_weights_after_loading", lambda self, layer: None)
    out = export(family, RECIPES[name], tmp_path, monkeypatch)
    served, ours = host.load(out, host.FAMILIES[family][0]), dqc.load(out, dtype="bfloat16")
    layers = [layer for layer in served.modules() if isinstance(layer, LinearBase | nn.Linear)]
    assert any(layer.weight.itemsize == 1 for layer in layers)
    expected = row_sums(layer.weight for layer in ours.modules() if isinstance(layer, nn.Linear))
    torch.testing.assert_close(row_sums(map(held_weight, layers)), expected, atol=1e-5, rtol=0)
