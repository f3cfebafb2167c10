"""Build the pipeline around the models that dqc loaded. Its other components are loaded by their own libraries."""

from __future__ import annotations

from typing import Any

from torch import nn

from dqc.checkpoint.components import is_modular, self_contained
from dqc.checkpoint.source import Source
from dqc.errors import DqcError, first_line
from dqc.loading.casts import cast_between_components
from dqc.loading.dtypes import Dtypes, dtype_of
from dqc.models import classes


def build_pipeline(source: Source, models: dict[str, nn.Module], dtypes: Dtypes) -> Any:
    index, others = source.pipeline_index or {}, source.models.keys() - models.keys()
    for name in others:
        source.components[name].location.fetch(source.models[name].files)
    # Not DiffusionPipeline, which drops a passed model that is optional, as Wan's are, and loads the dense one.
    pipeline_class = classes.find_class("diffusers", index["_class_name"])
    ready: dict[str, Any] = dict(models)
    try:
        if source.scheduler_settings:
            ready["scheduler"] = source.accessories["scheduler"].from_config(source.scheduler_config())
        if is_modular(index):
            ready |= {name: _load(source, name, dtypes) for name in source.components if name not in ready}
            pipe = pipeline_class(modular_config_dict=self_contained(index))
            pipe.update_components(**ready)
        else:
            variants = (source.components[name].variant for name in others)
            pipe = pipeline_class.from_pretrained(
                source.location.folder,
                dtype=dtypes,
                variant=next(filter(None, variants), None),  # diffusers takes it for those that have it.
                use_safetensors=True,
                local_files_only=True,
                **{name: None for name, entry in index.items() if entry == [None, None]},
                **ready,
            )
    except (OSError, ValueError, ImportError) as error:
        raise DqcError(f"diffusers cannot load the rest of {source.location.name}: {first_line(error)}") from error
    if dropped := [name for name, model in models.items() if getattr(pipe, name, None) is not model]:
        raise DqcError(
            f"{pipeline_class.__name__} did not take its {dropped[0]}. Load it yourself, and call dqc.quantize."
        )
    if isinstance(dtypes, dict):
        cast_between_components(pipe)
    return pipe


def _load(source: Source, name: str, dtypes: Dtypes) -> Any:
    """`ModularPipeline.load_components` would only log a component's failure, and go on without it."""
    component = source.components[name]
    options = {"dtype": dtype_of(dtypes, name), "variant": component.variant, "use_safetensors": True}
    return component.kind.from_pretrained(
        component.folder, local_files_only=True, **options if component.is_model else {}
    )
