"""What a LoRA's header, and peft's config beside it, say about its strength and its layout."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dqc.checkpoint.lora.keys import Kind, Layer
from dqc.checkpoint.lora.matrices import MisfitError
from dqc.checkpoint.lora.request import PEFT_CONFIG, RANK, Lora
from dqc.checkpoint.stored_patterns import matches
from dqc.errors import DqcError
from dqc.io.text import parse_json
from dqc.models import components

# Header entries that hold a peft config as JSON. The first is diffusers'.
_CONFIG_ENTRIES = ("lora_adapter_metadata", "lora_config", "adapter_config", "peft_config")
# Options that may also be header entries of their own.
_PLAIN_ENTRIES = ("lora_alpha", "alpha", "use_rslora", "swiglu_gate_first")
_HONOURED = {*_PLAIN_ENTRIES, "r", "rank_pattern", "alpha_pattern", "use_dora"}
# These steer training, or say what the tensors show anyway.
_HARMLESS = re.compile(
    r"task_type|auto_mapping|peft_version|base_model_name_or_path|revision|inference_mode|runtime_config"
    r"|(target|exclude)_modules|modules_to_save|layers_(to_transform|pattern)|(lora_)?bias|ensure_weight_tying"
    r"|(lora|rank|module)_dropout|rank_dropout_scale|use_effective_conv2d|decompose_(both|factor)"
    r"|megatron_(config|core)|qalora_group_size|(loftq|eva|corda|astra|lora_ga|velora)_config"
)
# Other initializations, such as PiSSA, subtract their starting point from the model.
_ALLOWED_VALUES = {
    "peft_type": ("lora", "loha", "lokr"),
    "init_lora_weights": ("true", "gaussian", "eva", "orthogonal", "mica"),
    "init_weights": ("true", "lycoris"),
}
# kohya's trainers store alpha in tensors. A converter that drops those may or may not fold them into the factors.
_DOUBTFUL_ALPHA = re.compile(r"ss_network_alpha|(?!ss_).*[._]alpha")
_DOUBTFUL_FACTOR = re.compile(r"(lora_|network_)?(scale|scaling|strength|multiplier)")


class _Config(NamedTuple):
    origin: str
    # In a pipeline's file, each option has its component's prefix. "" holds those with none.
    sections: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, origin: str, options: Mapping[str, Any]) -> _Config:
        sections: dict[str, dict[str, Any]] = {}
        for key, value in options.items():
            component, _, option = key.rpartition(".")
            sections.setdefault(component, {})[option] = value
        return cls(origin, sections)

    def options_for(self, layer: Layer) -> list[dict[str, Any]]:
        """A converter may have changed the tensors' prefix, and left the header's. Then several sections may apply."""
        named = [name for name in (layer.prefix.removesuffix("."), layer.part) if name and name in self.sections]
        chosen = named[:1] or [name for name in self.sections if name and _may_describe(name, layer)]
        shared = self.sections.get("", {})
        return [shared | self.sections[str(name)] for name in chosen] or [shared]


def _may_describe(component: str, layer: Layer) -> bool:
    if layer.part is Kind.DENOISER or _is_denoiser(str(layer.part)):
        return _is_denoiser(component) or not re.match("text_encoder|vae", component)
    return isinstance(layer.part, Kind) and component.startswith("text_encoder")


def _is_denoiser(component: str) -> bool:
    return components.kind_by_name(component) is components.Kind.DENOISER


class Header:
    def __init__(self, lora: Lora, metadata: Mapping[str, str], layers: Sequence[Layer]) -> None:
        self._lora = lora
        # A lone number in the header is for a file with no alpha tensors.
        has_alphas = any("alpha" in layer.entries for layer in layers)
        plain = [key for key in _PLAIN_ENTRIES if key in metadata and not (has_alphas and key.endswith("alpha"))]
        try:
            self._configs = [_Config.of(key, parse_json(metadata[key])) for key in _CONFIG_ENTRIES if key in metadata]
            self._configs.append(_Config.of(PEFT_CONFIG, lora.adapter_config))
            self._configs.append(_Config.of("the header", {key: _plain_value(metadata[key]) for key in plain}))
            for config in self._configs:
                self._require_known(config)
                self._require_patterns_apply(config, layers)
        except (ValueError, TypeError, AttributeError) as error:
            raise DqcError(f"The adapter metadata of {lora.path} is damaged ({error}). Download it again.") from error
        self._doubtful = {} if has_alphas else dict(_doubtful_numbers(metadata))

    def factor(self, layer: Layer, rank: int | None) -> float:
        """`rank` is None for a LoKr of two full matrices, which LyCORIS does not scale and peft does."""
        try:
            readings = dict(self._readings(layer, rank))
        except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
            raise MisfitError(f"its adapter config is damaged ({error})") from error
        if not all(map(math.isfinite, readings.values())):
            raise MisfitError("its alpha is not a finite number")
        first, *others = readings.values() or [1.0]
        if not all(math.isclose(first, other, rel_tol=1e-6) for other in others):
            listed = ", ".join(f"{factor:g} by {origin}" for origin, factor in readings.items())
            raise DqcError(
                f"{self._lora.path.name} leaves the strength of {layer.name} in doubt: {listed}. Say which alpha it "
                f"has with FILE:alpha=NUMBER, or with FILE:alpha={RANK} if its factors are already scaled."
            )
        return first

    def is_on(self, layer: Layer, option: str) -> bool | None:
        """None if nothing says."""
        values = [options[option] for _, options in self._options(layer) if options.get(option) is not None]
        if not all(isinstance(value, bool) and value == values[0] for value in values):
            raise MisfitError(f"its {option} is given as {values!r:.80}")
        return values[0] if values else None

    def _options(self, layer: Layer) -> Iterator[tuple[str, dict[str, Any]]]:
        for config in self._configs:
            for number, options in enumerate(config.options_for(layer), 1):
                yield config.origin if number == 1 else f"{config.origin} ({number})", options

    def _readings(self, layer: Layer, rank: int | None) -> Iterator[tuple[str, float]]:
        """Each factor that the file could mean, after the reason."""
        power = 0.5 if self.is_on(layer, "use_rslora") else 1
        if self._lora.alpha == RANK and "alpha" not in layer.entries:
            return
        if (alpha := _alpha_tensor(layer) if "alpha" in layer.entries else self._lora.alpha) is not None:
            yield "its alpha", float(alpha) / math.pow(rank, power) if rank else 1.0
            return
        is_stated = False
        for origin, options in self._options(layer):
            stated_rank = _patterned(options, layer, "rank_pattern", options.get("r"))
            for key in ("lora_alpha", "alpha"):
                if (alpha := _patterned(options, layer, "alpha_pattern", options.get(key))) is not None:
                    is_stated = True
                    for divisor in filter(None, (rank, stated_rank)):
                        yield f"{key} in {origin} at rank {divisor}", float(alpha) / math.pow(divisor, power)
        if rank and not is_stated:
            yield "its tensors", 1.0
            for key, number in self._doubtful.items():
                yield key, number / rank if key.endswith("alpha") else number

    def _require_known(self, config: _Config) -> None:
        """An option that is off changes nothing, whatever it is."""
        for options in config.sections.values():
            for option, value in options.items():
                is_known = option in _HONOURED or _HARMLESS.fullmatch(option)
                if value and not is_known and str(value).lower() not in _ALLOWED_VALUES.get(option, ()):
                    raise DqcError(
                        f"{self._lora.path} was trained with {option}={value!r:.80}, as {config.origin} says. That may "
                        "change what it computes, and dqc cannot merge it. Merge it with its trainer, or try it as an "
                        "adapter with load_lora_weights."
                    )

    def _require_patterns_apply(self, config: _Config, layers: Sequence[Layer]) -> None:
        """Patterns that name no layer were written for other names than the tensors now have."""
        unscaled = [layer for layer in layers if "alpha" not in layer.entries and self._lora.alpha is None]
        pairs = [(o, layer) for layer in unscaled for o in config.options_for(layer) if o.get("alpha_pattern")]
        if pairs and all(_patterned(options, layer, "alpha_pattern", None) is None for options, layer in pairs):
            raise DqcError(
                f"The alpha_pattern of {self._lora.path} names none of its layers, so their strengths are unknown. "
                "Use the file that its trainer wrote, or give one alpha with FILE:alpha=NUMBER."
            )


def _patterned(options: Mapping[str, Any], layer: Layer, patterns: str, default: Any) -> Any:
    for pattern, value in (options.get(patterns) or {}).items():
        if matches(rf"(.*\.)?({pattern})$", layer.name):
            return value
    return default


def _plain_value(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def _doubtful_numbers(metadata: Mapping[str, str]) -> Iterator[tuple[str, float]]:
    for key, text in metadata.items():
        if _DOUBTFUL_ALPHA.fullmatch(key) or _DOUBTFUL_FACTOR.fullmatch(key):
            with suppress(ValueError):  # A resized LoRA's alpha is "Dynamic".
                yield key, float(text)


def _alpha_tensor(layer: Layer) -> float:
    if (alpha := layer.entries["alpha"].tensor).numel != 1 or alpha.dtype.is_complex:
        raise MisfitError(f"its alpha holds {alpha.numel} numbers of {alpha.dtype}")
    return float(alpha.read(0, 1))
