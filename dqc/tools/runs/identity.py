"""Which weights a report scored: their size, and keys that are the same on every machine and reveal nothing."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from dqc.calibration import calibration_sampling
from dqc.checkpoint.fingerprint import content_key, digest_of, model_key
from dqc.checkpoint.location import MODEL_CONFIG
from dqc.checkpoint.lora import Loras
from dqc.checkpoint.source import Source
from dqc.generation.sampling import Sampling
from dqc.io.keys import key_of
from dqc.io.public import public_config
from dqc.io.text import read_json_object
from dqc.loading.dtypes import dtype_of
from dqc.loading.load_plan import LoadPlan
from dqc.tools.runs.base import Conditions, Model
from dqc.tools.runs.models import StoredModel


def base_keys(source: Source, lora: Loras | None) -> list[str]:
    return [model_key(source, component, lora) for component in source.models]


def plan_key(load_plan: LoadPlan) -> str:
    """Of what a plan would write in dqc's format. It is taken before calibration, and covers what that is given."""
    source, recipe, samples = load_plan.source, load_plan.recipe, []
    if load_plan.choices.awaits_calibration and source.pipeline_index is not None:
        samples = [
            sample.key for sample in calibration_sampling(partial(Sampling.of, source), recipe.calibration).samples
        ]
    dtypes = {name: dtype_of(load_plan.dtype, name) for name in source.models}
    layers = [(row.full_name, row.spec.key) for row in load_plan.plan if row.spec]
    base = content_key(source, [], load_plan.lora, whole_pipeline=True)
    return key_of(base, recipe.to_dict(), dtypes, layers, samples)


def files_key(weight_files: Iterable[Path]) -> str:
    """With the configs beside them, which hold the rotations and the speed-ups."""
    files = [(digest_of(path), _config_beside(path)) for path in weight_files]
    return key_of(sorted(map(key_of, files)))


def _config_beside(weights: Path) -> object:
    config = weights.with_name(MODEL_CONFIG)
    return public_config(read_json_object(config)) if config.is_file() else None


def reference_keys(reference: Model) -> list[str]:
    """There are none for a live pipeline, of which no file is a witness."""
    return base_keys(reference.source, reference.lora) if isinstance(reference, StoredModel) else []


def candidate_key(candidate: Model, reference: Model, conditions: Conditions) -> str | None:
    if not isinstance(candidate, StoredModel):
        return None
    if candidate.recipe:
        return plan_key(LoadPlan.of(candidate.source, candidate.recipe, conditions.dtypes, candidate.lora))
    return files_key(files_beyond(candidate, reference))


def weight_files(model: Model) -> set[Path]:
    models = model.source.models.values() if isinstance(model, StoredModel) else ()
    return {path for stored in models for path in stored.files}


def files_beyond(candidate: Model, reference: Model) -> set[Path]:
    """Those that the candidate brings, and does not take from the reference."""
    return weight_files(candidate) - weight_files(reference)


def size_of(files: Iterable[Path]) -> int | None:
    return sum(path.stat().st_size for path in files) or None
