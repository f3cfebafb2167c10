"""Hold a model to what its recipe was tuned for: its weights as it loads, and its pipeline's calls from then on."""

from __future__ import annotations

import torch
from torch import nn

from dqc.checkpoint.layout import QuantizationConfig
from dqc.checkpoint.manifest import Provenance
from dqc.models.components import Kind, kind_of
from dqc.models.pipeline_hooks import watch_pipelines
from dqc.models.tuned_for import note_tuning, usage_of_weights, warn_of_departures
from dqc.planning.recipe import TunedFor


def follow_tuning(model: nn.Module, provenance: Provenance) -> None:
    """Calibration loads a model under its recipe's name, but unquantized."""
    tuned_for = (provenance.recipe or {}).get("tuned_for")
    if tuned_for and kind_of("transformer", model) is Kind.DENOISER and (quantization := QuantizationConfig.of(model)):
        check_weights(provenance, quantization.dtype)
        note_tuning(model, tuned_for)
        watch_pipelines()
    else:
        note_tuning(model, None)


def check_weights(provenance: Provenance, dtype: torch.dtype) -> None:
    if stored := (provenance.recipe or {}).get("tuned_for"):
        tuned_for = TunedFor.model_validate(stored).model_dump()
        warn_of_departures(tuned_for, usage_of_weights(provenance.loras, dtype))
