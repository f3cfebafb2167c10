"""List the ways to run a model on a card, the recommended one first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch

from dqc.checkpoint.layout import dtype_name, parse_dtype
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.source import Source
from dqc.errors import DqcError, first_line
from dqc.generation.offload import Offload
from dqc.generation.sampling import Sampling
from dqc.generation.schedulers import scheduler_of_source
from dqc.io.text import StrPath
from dqc.loading.load_plan import skeleton
from dqc.models import classes
from dqc.models.components import Kind, kinds_of, named
from dqc.models.inventory import weight_bytes
from dqc.models.pipeline_info import PipelineInfo, with_workflow
from dqc.tools.fit.activations import Activations, trace_activations
from dqc.tools.fit.cards import Card
from dqc.tools.fit.footprint import Footprint, Sizer, peak_bytes
from dqc.tools.fit.schema import Fit, Option

# From the fastest to the slowest.
OFFLOADS = (Offload.NONE, Offload.MODEL, Offload.BLOCK)
# Block offloading sends every weight to the card on every step, so it is preferred only to formats below this.
LEAST_SNR_DB = 20.0
# A text encoder or an autoencoder below this share of the largest model is not worth quantizing: FLUX's CLIP.
SMALL_SHARE = 0.1


def fit(
    model: StrPath,
    card: Card,
    arguments: Mapping[str, Any] | None = None,
    dtype: torch.dtype | str | None = None,
    options: HubOptions | None = None,
) -> Fit:
    """`dtype` defaults to the stored one if that has 16 bits, and else to BF16."""
    source = open_source(model, options, headers_only=True)
    dtype = parse_dtype(dtype or (source.dtype if source.dtype.itemsize == 2 else torch.bfloat16))
    activations, notes = _activations(source, dtype, arguments or {})
    models = {name: skeleton(stored, dtype) for name, stored in source.models.items()}
    sizer = Sizer(models, activations, card.vram_bytes, partial(scheduler_of_source, source))
    found = sorted(_options(source, sizer, card), key=_preference)
    if card.capability is None:
        notes.append("Pass --card to see which formats are native on it. The others save memory, but not time.")
    if any(stored.quantization for stored in source.models.values()):
        notes.append("This model is quantized already. For other methods, name its original.")
    if lighter := _lighter_workflows(source):
        notes.append(f"Every workflow's weights are counted. To load less, pass --workflow: {', '.join(lighter)}.")
    shown = {name: value if isinstance(value, int | float) else str(value) for name, value in (arguments or {}).items()}
    return Fit(model=str(model), card=card, dtype=dtype_name(dtype), arguments=shown, options=found, notes=notes)


def _lighter_workflows(source: Source) -> list[str]:
    if (index := source.pipeline_index) is None:
        return []
    workflows = PipelineInfo.of_index(index).workflows
    return [name for name in workflows if source.models.keys() - with_workflow(index, name).keys()]


def _activations(
    source: Source, dtype: torch.dtype, arguments: Mapping[str, Any]
) -> tuple[dict[str, Activations] | None, list[str]]:
    guess = "Activations are only guessed, at a quarter of the weights, whatever the picture's size"
    if source.pipeline_index is None:
        return None, [f"{guess}, and no text encoder or VAE is counted. For an estimate, name the whole pipeline."]
    sampling = Sampling.of(source, arguments=arguments)
    models = {
        name: classes.build_on_meta(own.model_class, own.config, dtype, own.tensors)
        for name, own in source.models.items()
    }
    try:
        return trace_activations(source, models, sampling), []
    except DqcError:
        raise
    except Exception as error:  # A pipeline may need its weights' values, as one that writes its own prompt does.
        return None, [f"{guess}, since the pipeline does not run without weights: {first_line(error)}"]


def _options(source: Source, sizer: Sizer, card: Card) -> Iterator[Option]:
    """For each method of the denoiser, its best option, and a faster one that needs no offloading."""
    is_quantized = any(stored.quantization for stored in source.models.values())
    encoders = [] if is_quantized else _large(sizer, Kind.TEXT_ENCODER)
    decoders = [] if is_quantized else [name for name in _large(sizer, Kind.AUTOENCODER) if _takes_int8(sizer, name)]
    offloads = OFFLOADS if source.pipeline_index else (Offload.NONE, Offload.BLOCK)

    @cache
    def footprint(component: str, choice: Choice) -> Footprint:
        return sizer.footprint(component, choice.to_dict())

    def option(denoiser: Choice, encoder: Choice, decoder: Choice, offload: Offload) -> Option:
        others = dict.fromkeys(encoders, encoder) | dict.fromkeys(decoders, decoder)
        choices = dict.fromkeys(source.denoisers, denoiser) | others
        parts = {name: footprint(name, choices.get(name, Choice())) for name in source.models}
        settings = {name: choice.to_dict() for name, choice in others.items() if choice != Choice()}
        components = {"components": settings} if settings else {}
        peak, snr = peak_bytes(parts, offload), combined_snr(denoiser, encoder, decoder)
        return Option(
            recipe=denoiser.to_dict() | components,
            offload=offload,
            weight_bytes=sum(part.weight_bytes for part in parts.values()),
            peak_bytes=peak,
            fits=peak <= card.vram_bytes,
            components={name or "model": part.weight_bytes for name, part in parts.items()},
            autoencoders=decoders,
            native=None if is_quantized else denoiser.native,
            snr_db=snr if math.isfinite(snr) else None,
        )

    for denoiser in [Choice()] if is_quantized else denoiser_choices(card.capability):
        encoder_choices = text_encoder_choices() if encoders else [Choice()]
        ways = product(encoder_choices, decoder_choices(card.capability) if decoders else [Choice()], offloads)
        own = sorted((option(denoiser, *way) for way in ways), key=_preference)
        resident = next((one for one in own if one.fits and one.offload == Offload.NONE), own[0])
        yield from [own[0]] if resident is own[0] else [own[0], resident]


def _large(sizer: Sizer, kind: Kind) -> list[str]:
    sizes = {name: weight_bytes(model) for name, model in sizer.models.items()}
    return [name for name in named(kinds_of(sizer.models), kind) if sizes[name] >= SMALL_SHARE * max(sizes.values())]


def _takes_int8(sizer: Sizer, component: str) -> bool:
    """Not if it has no layer to quantize, as many of sound's have not."""
    try:
        sizer.footprint(component, Choice("int8").to_dict())
    except DqcError:
        return False
    return True


def _preference(option: Option) -> tuple[float, ...]:
    if not option.fits:
        return (1, option.peak_bytes, -(option.snr_db or math.inf))
    snr = math.inf if option.snr_db is None else option.snr_db
    return (0, snr < LEAST_SNR_DB, option.offload == Offload.BLOCK, -snr, OFFLOADS.index(option.offload))


class Traits(NamedTuple):
    # Signal-to-noise of a matmul on Gaussian values, in dB: with quantized activations, and weight-only.
    snr: float
    weight_only_snr: float
    # The first compute capability with tensor cores for the format that dqc uses.
    native_from: tuple[int, int]


# The tests hold each figure to the method itself, and to the backends' own rules.
TRAITS = {
    "int8": Traits(39.1, 42.0, (8, 0)),
    "w6a8": Traits(34.4, 35.0, (8, 0)),
    "w5a8": Traits(29.0, 29.2, (8, 0)),
    "fp8": Traits(28.6, 31.5, (8, 9)),
    "mxfp8": Traits(28.6, 31.5, (10, 0)),
    "w4a8": Traits(23.4, 23.5, (8, 0)),
    "nvfp4": Traits(18.1, 21.7, (10, 0)),
    "w3a8": Traits(17.3, 17.3, (8, 0)),
    "mxfp4": Traits(16.0, 19.1, (10, 0)),
}
# Each is the most faithful for its size.
TEXT_ENCODER_METHODS = ("int8", "w6a8", "w5a8", "w4a8")


@dataclass(frozen=True)
class Choice:
    method: str = "none"
    weight_only: bool = False
    # None: the card is not known.
    native: bool | None = True

    @property
    def snr(self) -> float:
        if self.method == "none":
            return math.inf
        return TRAITS[self.method].weight_only_snr if self.weight_only else TRAITS[self.method].snr

    def to_dict(self) -> dict[str, Any]:
        return {"method": self.method, **({"activations": "none"} if self.weight_only else {})}


def denoiser_choices(capability: tuple[int, int] | None) -> list[Choice]:
    """Where a format is emulated, quantizing its activations would cost fidelity and gain no speed."""
    native = {method: capability and capability >= traits.native_from for method, traits in TRAITS.items()}
    return [Choice(), *(Choice(method, own is False, own) for method, own in native.items())]


def text_encoder_choices() -> list[Choice]:
    """A text encoder runs once a picture, so only its size matters."""
    return [Choice(), *(Choice(method, True) for method in TEXT_ENCODER_METHODS)]


def decoder_choices(capability: tuple[int, int] | None) -> list[Choice]:
    is_emulated = capability is not None and capability < TRAITS["int8"].native_from
    return [Choice(), Choice("int8", is_emulated)]


def combined_snr(*choices: Choice) -> float:
    noise = sum(10 ** (-choice.snr / 10) for choice in choices)
    return -10 * math.log10(noise) if noise else math.inf
