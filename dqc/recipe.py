"""What the user asked for. The plan says what that means for one model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator

from dqc.documents import read_document
from dqc.errors import DqcError, suggest
from dqc.files import StrPath
from dqc.quant_methods import METHODS, QuantSpec, spec_for

METHOD_NAMES = (*METHODS, "none")
RECIPE_SUFFIXES = (".yaml", ".yml", ".json")
Granularity = Literal["channel", "tensor", "block"]
ScaleRounding = Literal["up", "floor"]
_CHOICES = {
    "method": METHOD_NAMES,
    "activations": METHOD_NAMES,
    "granularity": get_args(Granularity),
    "scale_rounding": get_args(ScaleRounding),
}


class Setting(BaseModel):
    """How to quantize a layer: a method and its options."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: str
    # None: as the method. "none": weight-only.
    activations: str | None = None
    granularity: Granularity = "channel"
    scale_rounding: ScaleRounding = "up"

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] == "missing":
                raise DqcError(f"The recipe has no {key}. Add one of: {', '.join(METHOD_NAMES)}.") from None
            raise DqcError(f"The recipe's {key} cannot be {problem['input']!r:.80}. {problem['msg']}.") from None

    @property
    def spec(self) -> QuantSpec | None:
        if self.method == "none":
            return None
        return spec_for(self.method, self.activations, self.granularity, self.scale_rounding)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        fields: dict[str, Any] = {}
        for key, value in given.items():
            name = str(key).strip().lower().replace("-", "_").replace(" ", "_")
            if name not in cls.model_fields:
                known = ", ".join(cls.model_fields)
                raise DqcError(f"A recipe has no key {key!r} here.{suggest(name, cls.model_fields)} Known: {known}.")
            if name in fields:
                raise DqcError(f"The recipe has the key {name!r} twice. Merge the two entries.")
            fields[name] = value
        return {name: value for name, value in fields.items() if value is not None}

    @field_validator(*_CHOICES, mode="before")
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
        if self.scale_rounding != "up" and not is_mx:
            raise DqcError(f"scale_rounding is an option of the MX methods, not of {self.method}. Remove it.")
        partners = ["none", *(name for name in METHODS if name == self.method or (is_mx and name.startswith("mx")))]
        if self.activations not in (None, *partners):
            raise DqcError(f"{self.method} cannot take {self.activations} activations. Use: {', '.join(partners)}.")
        return self


class Recipe(Setting):
    """A method, and the layers and components that it applies to. See docs/recipes.md."""

    # None: the default choice of layers.
    include: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()
    overrides: dict[str, Setting] = {}
    components: dict[str, Recipe] = {}

    @classmethod
    def of(cls, recipe: RecipeLike) -> Recipe:
        """Resolve a method name, a dict, a YAML or JSON file, or a Recipe."""
        if isinstance(recipe, Recipe):
            return recipe
        if isinstance(recipe, Mapping):
            return cls(**{str(key): value for key, value in recipe.items()})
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

    def to_dict(self) -> dict[str, Any]:
        """The keys that depart from their defaults, as `Recipe.of` takes them."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @field_validator("include", "ignore", mode="before")
    @classmethod
    def _one_pattern_is_a_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("overrides", "components", mode="before")
    @classmethod
    def _a_name_is_a_method(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given

        def expand(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {str(key): item for key, item in value.items()}
            return {"method": value} if isinstance(value, str) else value

        return {key: expand(value) for key, value in given.items()}

    @model_validator(mode="after")
    def _components_are_flat(self) -> Self:
        if any(recipe.components for recipe in self.components.values()):
            raise DqcError("A component's recipe cannot have components of its own. Move them to the top.")
        return self


RecipeLike = Recipe | Mapping[str, Any] | StrPath


def _names_a_file(text: str) -> bool:
    if text.strip().lower() in METHOD_NAMES:
        return False
    return text.lower().endswith(RECIPE_SUFFIXES) or os.sep in text or os.path.isfile(text)
