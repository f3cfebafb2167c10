"""What the user asked for. The plan says what that means for one model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dqc.errors import DqcError, suggest
from dqc.io.disk import write_atomically
from dqc.io.documents import on_one_line, read_document, yaml_text
from dqc.io.text import StrPath, json_text
from dqc.models.request import MAX_STEP
from dqc.quant_methods import METHODS, QuantSpec, spec_for
from dqc.quant_methods.methods import activation_methods
from dqc.quant_methods.rotation import GROUPS
from dqc.speedups import SPEEDUPS

METHOD_NAMES = (*METHODS, "none")
RECIPE_SUFFIXES = (".yaml", ".yml", ".json")
MAX_RANK = 512
MAX_COMPONENTS = 32
Granularity = Literal["channel", "tensor", "block"]
ScaleRounding = Literal["best", "up", "floor"]
_CHOICES = {
    "method": METHOD_NAMES,
    "activations": METHOD_NAMES,
    "wide_activations": METHOD_NAMES,
    "granularity": get_args(Granularity),
    "scale_rounding": get_args(ScaleRounding),
}


class _Section(BaseModel):
    """A part of a recipe. Its keys are read as people type them, and its errors are DqcErrors."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] == "missing" and not key.endswith("method"):
                raise DqcError(f"The recipe has no {key}. Add it.") from None
            if problem["type"] == "missing":
                raise DqcError(f"The recipe has no {key}. Add one of: {', '.join(METHOD_NAMES)}.") from None
            raise DqcError(f"The recipe's {key} cannot be {problem['input']!r:.80}. {problem['msg']}.") from None

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        fields: dict[str, Any] = {}
        for key, value in given.items():
            name = str(key).strip().lower().replace("-", "_").replace(" ", "_")
            if name not in (known := cls._known_keys()):
                raise DqcError(f"A recipe has no key {key!r} here.{suggest(name, known)} Known: {', '.join(known)}.")
            if name in fields:
                raise DqcError(f"The recipe has the key {name!r} twice. Merge the two entries.")
            fields[name] = value
        fields = {name: value for name, value in fields.items() if value is not None}
        return fields | {key: SPEEDUPS[key].parse(fields[key]) or "none" for key in SPEEDUPS if key in fields}

    @classmethod
    def _known_keys(cls) -> list[str]:
        return list(cls.model_fields)


class Calibration(_Section):
    """What the pipeline generates to calibrate on. The keys mean what they do for `compare`."""

    prompts: tuple[str, ...] | None = None
    seeds: int | None = None
    steps: int | None = None
    scheduler: str | None = None
    arguments: dict[str, JsonValue] = {}

    @field_validator("prompts", mode="before")
    @classmethod
    def _one_prompt_is_a_list(cls, given: Any) -> Any:
        if isinstance(given, str) and given.lower().endswith((".txt", ".csv", ".tsv", ".json", ".jsonl")):
            raise DqcError(f"calibration.prompts names the file {given}. List the prompts, so the recipe stands alone.")
        return [given] if isinstance(given, str) else given


class TunedLora(_Section):
    file: str
    sha256: str
    scale: float


class TunedFor(_Section):
    """What `tune` confirmed the recipe with. It changes no layer. None: the pipeline did not say."""

    steps: int | None = None
    scheduler: str | None = None
    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    dtype: str | None = None
    loras: tuple[TunedLora, ...] = ()

    @field_validator("loras", mode="before")
    @classmethod
    def _keys_are_text(cls, given: Any) -> Any:
        return list(map(_with_text_keys, given)) if isinstance(given, list | tuple) else given


class Setting(_Section):
    """How to quantize a layer: a method and its options."""

    method: str
    # None: as the method. "none": weight-only.
    activations: str | None = None
    granularity: Granularity = "channel"
    scale_rounding: ScaleRounding = "best"
    dual_scale: bool = False
    # The widest group, or 0 for none. None: as the method.
    rotation: int | None = None
    # These four need calibration, which keeps each for the layers that it helps.
    smoothing: bool = False
    low_rank: int = Field(default=0, ge=0, le=MAX_RANK)
    gptq: bool = False
    static_activations: bool = False

    @property
    def spec(self) -> QuantSpec | None:
        if self.method == "none":
            return None
        options = self.activations, self.granularity, self.scale_rounding, self.dual_scale, self.rotation
        spec = spec_for(self.method, *options)
        static = self.static_activations and spec.activations is not None
        return replace(
            spec, smoothing=self.smoothing, low_rank=self.low_rank, gptq=self.gptq, static_activations=static
        )

    @field_validator("rotation", mode="before")
    @classmethod
    def _true_is_the_widest_group(cls, given: Any) -> int:
        groups = {"true": GROUPS[0], "false": 0, "0": 0, **{str(group): group for group in GROUPS}}
        if (word := str(given).strip().lower()) not in groups:
            raise DqcError(f"rotation cannot be {given!r:.80}. Write true, false, or a group of 4, 16, 64 or 256.")
        return groups[word]

    @field_validator(*_CHOICES, mode="before", check_fields=False)
    @classmethod
    def _known_word(cls, given: Any, info: ValidationInfo) -> str:
        word, choices = str(given).strip().lower(), _CHOICES[str(info.field_name)]
        if word not in choices:
            raise DqcError(
                f"Unknown {info.field_name} {given!r:.80}.{suggest(word, choices)} Choose from: {', '.join(choices)}."
            )
        return word

    @model_validator(mode="after")
    def _options_fit_the_method(self) -> Self:
        is_mx = self.method.startswith("mx")
        if self.granularity != "channel" and self.method != "fp8":
            raise DqcError(f"granularity is an option of fp8, not of {self.method}. Remove it.")
        if self.scale_rounding != "best" and not is_mx:
            raise DqcError(f"scale_rounding is an option of the MX methods, not of {self.method}. Remove it.")
        if self.dual_scale and self.method != "mxfp4":
            raise DqcError(f"dual_scale is an option of mxfp4, not of {self.method}. Remove it.")
        if self.static_activations and (is_mx or self.activations == "none"):
            raise DqcError("static_activations needs fp8, int8 or nvfp4 activations. Remove it.")
        partners = ["none", *activation_methods(self.method)]
        if self.activations not in (None, *partners):
            raise DqcError(f"{self.method} cannot take {self.activations} activations. Use: {', '.join(partners)}.")
        return self


class Recipe(Setting):
    """A method, and the layers and components that it applies to. See docs/recipes.md.

    Each speed-up is a field too, such as `attention`.
    """

    model_config = ConfigDict(extra="allow")

    # None: the default choice of layers.
    include: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()
    overrides: dict[str, Setting] = {}
    components: dict[str, Recipe] = {}
    # Steps, counted from the end if negative, on which the denoiser's activations are `wide_activations`.
    wide_steps: tuple[int, ...] = ()
    wide_activations: str = "none"
    fold_modulation: bool = True
    calibration: Calibration = Calibration()
    tuned_for: TunedFor | None = None

    @classmethod
    def of(cls, recipe: RecipeLike) -> Recipe:
        """Resolve a method name, a dict, a YAML or JSON file, or a Recipe."""
        if isinstance(recipe, Recipe):
            return recipe
        if isinstance(recipe, Mapping):
            return cls(**_with_text_keys(recipe))
        if not isinstance(recipe, str | os.PathLike):
            raise DqcError(f"A recipe is a method name, a dict, a file or a Recipe, not {recipe!r:.80}.")
        if isinstance(recipe, str) and not _names_a_file(recipe):
            return cls(method=recipe)
        document = read_document(Path(recipe).expanduser())
        if not isinstance(document, Mapping):
            raise DqcError(f"{recipe} is not a recipe. It should hold keys and values, such as 'method: fp8'.")
        try:
            return cls.of(document)
        except DqcError as error:
            raise DqcError(f"{recipe}: {error}") from None

    @property
    def label(self) -> str:
        """Such as "int8 + fp8 attention + step cache"."""
        parts = [self.spec.label] if self.spec else []
        parts += [SPEEDUPS[key].label(setting) for key, setting in self.speedups.items() if setting]
        return " + ".join(parts) or "none"

    @property
    def speedups(self) -> dict[str, Any]:
        """The setting of each that it names. None switches off what a checkpoint or the top level has."""
        given = self.model_extra or {}
        return {key: speedup.parse(given[key]) for key, speedup in SPEEDUPS.items() if key in given}

    def folds(self, component: str) -> bool:
        """Whether that component's modulation may be folded."""
        return self.fold_modulation and self.components.get(component, self).fold_modulation

    def with_keys(self, **keys: Any) -> Recipe:
        return Recipe.of(self.to_dict() | keys)

    def to_dict(self) -> dict[str, Any]:
        """The keys that depart from their defaults, as `Recipe.of` takes them."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def save(self, path: StrPath, comment: str | None = None) -> None:
        """Write YAML or JSON, as the suffix says. `comment` heads a YAML file; JSON has no place for it."""
        file = Path(path).expanduser()
        if file.suffix.lower() not in RECIPE_SUFFIXES:
            raise DqcError(f"{path} is no name for a recipe. Name a file that ends in .yaml or .json.")
        write_atomically(file, json_text(self.to_dict()) if file.suffix.lower() == ".json" else self.to_yaml(comment))

    def to_yaml(self, comment: str | None = None) -> str:
        keys = self.to_dict()
        if overrides := keys.pop("overrides", None):
            keys["overrides"] = {
                pattern: on_one_line(setting) if len(setting) > 1 else setting["method"]
                for pattern, setting in overrides.items()
            }
        return "".join(f"# {line}\n" for line in (comment or "").splitlines()) + yaml_text(keys)

    def __getattr__(self, name: str) -> Any:
        if name in SPEEDUPS:
            return self.speedups.get(name) or SPEEDUPS[name].off
        return super().__getattr__(name)  # type: ignore[misc]

    @classmethod
    def _known_keys(cls) -> list[str]:
        return [*cls.model_fields, *SPEEDUPS]

    @field_validator("include", "ignore", mode="before")
    @classmethod
    def _one_pattern_is_a_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("calibration", "tuned_for", mode="before")
    @classmethod
    def _keys_are_text(cls, given: Any) -> Any:
        return _with_text_keys(given)

    @field_validator("wide_steps", mode="before")
    @classmethod
    def _first_and_last_are_a_list(cls, given: Any) -> list[int]:
        ends = {str(key).strip().lower(): count for key, count in given.items()} if isinstance(given, Mapping) else {}
        numbers = list(given) if isinstance(given, list | tuple) else list(ends.values())
        is_sound = all(type(number) is int and abs(number) <= MAX_STEP for number in numbers)
        if isinstance(given, list | tuple) and is_sound:
            return numbers
        if not (ends and is_sound and ends.keys() <= {"first", "last"} and min(numbers) >= 0):
            raise DqcError(
                f"wide_steps cannot be {given!r:.80}. Write {{first: 2, last: 1}}, or a list such as [0, 1, -1]."
            )
        return [*range(ends.get("first", 0)), *range(-ends.get("last", 0), 0)]

    @field_validator("overrides", "components", mode="before")
    @classmethod
    def _a_name_is_a_method(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, Mapping):
            return given
        if info.field_name == "components" and len(given) > MAX_COMPONENTS:
            raise DqcError(f"The recipe names more than {MAX_COMPONENTS} components. Layers go under `overrides`.")
        if info.field_name == "components" and any(_has_components(value) for value in given.values()):
            raise DqcError("A component's recipe cannot have components of its own. Move them to the top.")
        return {
            key: {"method": value} if isinstance(value, str) else _with_text_keys(value) for key, value in given.items()
        }

    @model_validator(mode="after")
    def _components_are_flat(self) -> Self:
        if any(recipe.tuned_for for recipe in self.components.values()):
            raise DqcError("A tuning is of the whole pipeline. Move `tuned_for` to the top.")
        if any(recipe.calibration != Calibration() for recipe in self.components.values()):
            raise DqcError("One calibration serves the whole pipeline. Move `calibration` to the top.")
        return self

    @model_validator(mode="after")
    def _wide_steps_are_wider(self) -> Self:
        inputs = self.activations or self.method
        if self.wide_steps and self.activations == "none":
            raise DqcError("wide_steps has nothing to widen in a weight-only recipe. Remove it.")
        if self.wide_activations != "none" and (
            not self.wide_steps or (inputs, self.wide_activations) != ("mxfp4", "mxfp8")
        ):
            raise DqcError("wide_activations goes with wide_steps, and can be none, or mxfp8 beside mxfp4 activations.")
        return self


RecipeLike = Recipe | Mapping[str, Any] | StrPath


def _with_text_keys(section: Any) -> Any:
    """A section's keys become keywords, and YAML's may be numbers."""
    return {str(key): value for key, value in section.items()} if isinstance(section, Mapping) else section


def _has_components(recipe: Any) -> bool:
    keys = recipe.to_dict() if isinstance(recipe, Recipe) else recipe
    return isinstance(keys, Mapping) and any(str(key).strip().lower() == "components" and keys[key] for key in keys)


def _names_a_file(text: str) -> bool:
    if text.strip().lower() in METHOD_NAMES:
        return False
    return text.lower().endswith(RECIPE_SUFFIXES) or os.sep in text or os.path.isfile(text)
