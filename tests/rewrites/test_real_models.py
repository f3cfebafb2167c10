"""The published sizes, with random weights, and a trained UNet."""

import pytest
import torch

import dqc
from benchmarks.folding import real_size_plan, unet_snr_db
from tests.support.folding import folded_rows


@pytest.mark.parametrize(
    ("class_name", "method", "gigabytes"),
    [
        pytest.param("MiniMaxH3Transformer3DModel", "int8", 21, marks=pytest.mark.slow),
        pytest.param("MiniMaxH3Transformer3DModel", "w4a8", 10.5, marks=pytest.mark.sweep),
        pytest.param("QwenImageTransformer2DModel", "int8", 16.5, marks=pytest.mark.sweep),
        pytest.param("HunyuanVideo15Transformer3DModel", "int8", 7.5, marks=pytest.mark.sweep),
    ],
)
def test_the_size_is_within_the_dry_runs_bound(class_name, method, gigabytes):
    bound, fitted = (real_size_plan(class_name, dqc.Recipe.of(method), is_fitted) for is_fitted in (False, True))
    assert fitted.bytes <= bound.bytes <= gigabytes * 1e9


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_trained_unet_loses_no_more_than_half_a_decibel(dtype):
    recipe = dqc.Recipe(method="int8", include="*.time_emb_proj")
    folded, plan = unet_snr_db(recipe, dtype, 4)
    assert len(folded_rows(plan)) >= 16
    assert folded > unet_snr_db(recipe.with_keys(fold_modulation=False), dtype, 4)[0] - 0.5
