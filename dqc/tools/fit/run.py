"""List the ways to run a model on a card, the recommended one first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from PIL import Image

from dqc.checkpoint.layout import dtype_name, parse_dtype
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.source import Source
from dqc.errors import DqcError, first_line
from dqc.generation.offload import Offload
from dqc.generation.pictures import picture_mode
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
from dqc.tools.fit.choices import Choice, combined_snr, decoder_choices, denoiser_choices, text_encoder_choices
from dqc.tools.fit.demand import demand_of, keeping_what_fits
from dqc.tools.fit.footprint import Footprint, Sizer
from dqc.tools.fit.schema import Fit, Option

# From the fastest to the slowest.
OFFLOADS = (Offload.NONE, Offload.MODEL, Offload.BLOCK)
# Block offloading sends weights to the card on every step, so it is preferred only to formats below this.
LEAST_SNR_DB = 20.0
# A text encoder or an autoencoder below this share of the largest model is not worth quantizing: FLUX's CLIP.
SMALL_SHARE = 0.1
# Of a blank input picture, where no size is given.
USUAL_SIDE = 1024
LONGEST_SIDE = 16384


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
    sizer = Sizer(models, activations, card.vram_bytes, partial(scheduler_of_source, source), card.has_triton)
    found = sorted(_options(source, sizer, card), key=partial(_preference, card))
    notes += card.notes()
    if quantized := [name or "the model" for name in _quantized(source)]:
        notes.append(f"Quantized already: {', '.join(quantized)}. For other methods, name the original.")
    if lighter := _lighter_workflows(source):
        notes.append(f"Every workflow's weights are counted. To load less, pass --workflow: {', '.join(lighter)}.")
    shown = {name: _shown(value) for name, value in (arguments or {}).items()}
    return Fit(model=str(model), card=card, dtype=dtype_name(dtype), arguments=shown, options=found, notes=notes)


def _shown(value: Any) -> Any:
    if isinstance(value, list):
        return [_shown(item) for item in value]
    return value if isinstance(value, int | float) else str(value)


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
    blanks, notes = _blank_pictures(source, arguments)
    sampling = Sampling.of(source, arguments={**arguments, **blanks})
    models = {
        name: classes.build_on_meta(stored.model_class, stored.config, dtype, stored.tensors)
        for name, stored in source.models.items()
    }
    try:
        return trace_activations(source, models, sampling), notes
    except DqcError:
        raise
    except Exception as error:  # A pipeline may need its weights' values, as one that writes its own prompt does.
        return None, [f"{guess}, since the pipeline does not run without weights: {first_line(error)}"]


def _blank_pictures(source: Source, arguments: Mapping[str, Any]) -> tuple[dict[str, Image.Image], list[str]]:
    """For those that the pipeline needs and was not given, with a note. Only their size counts."""
    pipeline = PipelineInfo.of_index(source.pipeline_index or {})
    names = [name for name in pipeline.missing(arguments) if name.endswith("image")]
    if not names:
        return {}, []
    width, height = (arguments.get(side) or USUAL_SIDE for side in ("width", "height"))
    if not all(isinstance(side, int) and 0 < side <= LONGEST_SIDE for side in (width, height)):
        raise DqcError(f"--height and --width must be from 1 to {LONGEST_SIDE}.")
    blank = Image.new(picture_mode(source.models["vae"].config if "vae" in source.models else {}), (width, height))
    return dict.fromkeys(names, blank), [f"An input picture of {width} × {height} is counted. For yours, pass --image."]


def _options(source: Source, sizer: Sizer, card: Card) -> Iterator[Option]:
    """For each method of the denoiser, its best option, and a faster one that needs no offloading."""
    quantized = _quantized(source)
    is_quantized = any(name in quantized for name in source.denoisers)
    encoders = [name for name in _large(sizer, Kind.TEXT_ENCODER) if name not in quantized]
    decoders = [name for name in _large(sizer, Kind.AUTOENCODER) if name not in quantized and _takes_int8(sizer, name)]
    offloads = OFFLOADS if source.pipeline_index else (Offload.NONE, Offload.BLOCK)

    preference = partial(_preference, card)

    @cache
    def footprint(component: str, choice: Choice) -> Footprint:
        return sizer.footprint(component, choice.to_dict())

    def option(denoiser: Choice, encoder: Choice, decoder: Choice, offload: Offload) -> Option:
        others = dict.fromkeys(encoders, encoder) | dict.fromkeys(decoders, decoder)
        choices = dict.fromkeys(source.denoisers, denoiser) | others
        parts = {name: footprint(name, choices.get(name, Choice())) for name in source.models}
        settings = {name: choice.to_dict() for name, choice in others.items() if choice != Choice()}
        components = {"components": settings} if settings else {}
        if offload == Offload.BLOCK:
            offload = keeping_what_fits(parts.values(), card.vram_bytes)
        demand, snr = demand_of(parts.values(), offload), combined_snr(denoiser, encoder, decoder)
        return Option(
            recipe=denoiser.to_dict() | components,
            offload=offload,
            weight_bytes=sum(part.weight_bytes for part in parts.values()),
            peak_bytes=demand.peak_bytes,
            ram_bytes=demand.ram_bytes,
            bus_bytes_per_step=demand.bus_bytes_per_step,
            fits=demand.peak_bytes <= card.vram_bytes and demand.ram_bytes <= (card.ram_bytes or math.inf),
            components={name or "model": part.weight_bytes for name, part in parts.items()},
            autoencoders=decoders,
            native=None if is_quantized else denoiser.native,
            snr_db=snr if math.isfinite(snr) else None,
        )

    for denoiser in [Choice()] if is_quantized else denoiser_choices(card.capability):
        encoder_choices = text_encoder_choices() if encoders else [Choice()]
        ways = product(encoder_choices, decoder_choices(card.capability) if decoders else [Choice()], offloads)
        ranked = sorted((option(denoiser, *way) for way in ways), key=preference)
        best = ranked[0]
        resident = next((other for other in ranked if other.fits and other.offload == Offload.NONE), best)
        yield from [best] if resident is best else [best, resident]


def _quantized(source: Source) -> list[str]:
    return [name for name, stored in source.models.items() if stored.quantization]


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


def _preference(card: Card, option: Option) -> tuple[float, ...]:
    snr = math.inf if option.snr_db is None else option.snr_db
    if not option.fits:
        excess = max(option.peak_bytes / card.vram_bytes, option.ram_bytes / (card.ram_bytes or math.inf))
        return (1, excess, -snr)
    is_by_block = option.offload.kind == Offload.BLOCK
    # Eight bits halve what waits in RAM, and more than halve what crosses the bus, since twice the blocks stay.
    streams_unquantized = option.bus_bytes_per_step > 0 and option.recipe["method"] == "none"
    return (0, snr < LEAST_SNR_DB, is_by_block, streams_unquantized, -snr, OFFLOADS.index(option.offload.kind))
