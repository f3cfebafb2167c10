"""What a whole file seems to be, from its tensors' names, when it is not what dqc was asked to read."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from dqc.checkpoint.foreign.weights import Tensors
from dqc.errors import DqcError

# Another quantizer -> the name of a tensor that only it writes. The first that matches counts.
_QUANTIZERS = {
    "Nunchaku (SVDQuant)": r"\.wscales$",
    "GPTQ or AWQ": r"\.(qweight|qzeros)$",
    "bitsandbytes": r"\.(weight\.(absmax|quant_state\.bitsandbytes__\w+)|SCB)$",
    "optimum-quanto": r"\.weight\._data(\._data)?$",
    "torchao": r"\._weight_qdata$",
    "HQQ": r"\.W_q$",
    "DFloat11": r"\.encoded_exponent$",
}
# What is no model -> the names of the tensors that make up most of it, and what to do with it.
_NO_MODELS = {
    "a LoRA": (
        r"[._]lora[._]?(A|B|up|down|linear_layer|[12]\.(up|down))\b|\.(lokr|hada|oft)_\w+(\.|$)|\.diff(_[bm])?$",
        "Name the model that it is for, and give this file to --lora (lora=).",
    ),
    "a textual inversion embedding": (
        r"^(emb_params|string_to_param\..*|clip_[lg]|t5(xxl)?|<.*>)$",
        "Load the model that it is for, and add this file with load_textual_inversion.",
    ),
    "an IP-Adapter": (
        r"^(ip_adapter|image_proj)\.",
        "Load the model that it is for, and add this file with load_ip_adapter.",
    ),
    "llama.cpp's vision tower (mmproj) of a text encoder": (
        r"^(v|mm)\.(blk|patch_embd|deepstack|\d+)\.",
        "Name the encoder's own .gguf file, and keep this one in the same folder.",
    ),
}
# A kind of model -> the name of a tensor that gives it away. The first that matches counts.
_MODELS = {
    "a ControlNet": r"(^|\.)(controlnet_\w+|input_hint_block|zero_convs)\.",
    "a VAE": r"(^|\.)(post_quant_conv|decoder\.(conv_in|conv1|up|up_blocks|upsamples))\.",
    "a denoiser": r"(^|\.)((double|single|joint|input|transformer)_blocks|time_embed(ding|der)?|t_embedder)\.",
    "a language model": r"(^|\.)(embed_tokens|token_embd|SelfAttention)\.",
    "a CLIP text encoder": r"(^|\.)token_embedding\.",
    "an image encoder": r"(^|\.)vision_model\.",
    "an upscaler": r"(^|\.)(rdb1|RDB1)\.",
}
# The kinds whose config diffusers cannot guess.
NEVER_GUESSED = ("a language model", "an image encoder", "an upscaler")


class MisfitError(DqcError):
    """The tensors are sound, but not this model's."""

    def __init__(self, message: str, is_other_kind: bool = False) -> None:
        super().__init__(message)
        # Of a pipeline's components, one of the file's own kind has the more useful complaint.
        self.is_other_kind = is_other_kind


def require_known_kind(tensors: Tensors) -> None:
    """Refuse what dqc cannot read as any model, before a config is fetched for it."""
    if not tensors:
        return
    path = next(iter(tensors.values())).path
    total = sum(tensor.numel for tensor in tensors.values())
    for kind, (pattern, cure) in _NO_MODELS.items():
        if 2 * sum(tensors[name].numel for name in _matching(pattern, tensors)) > total:
            raise MisfitError(f"{path} seems to be {kind}, and no whole model. {cure}")
    for tool, pattern in _QUANTIZERS.items():
        if names := _matching(pattern, tensors):
            raise _unreadable(path, tool, names[0])
    if scales := _scales_of_sdnq(tensors):
        raise _unreadable(path, "SDNQ", scales[0])


def kind_of_model(names: Collection[str]) -> str | None:
    return next((kind for kind, pattern in _MODELS.items() if _matching(pattern, names)), None)


def _matching(pattern: str, names: Collection[str]) -> list[str]:
    return list(filter(re.compile(pattern).search, names))


def _scales_of_sdnq(tensors: Tensors) -> list[str]:
    """Many norms have a `scale` too, but none has one beside a weight of codes."""
    layers = (name.removesuffix("scale") for name in tensors if name.endswith(".scale"))
    weights = {layer: tensors.get(f"{layer}weight") for layer in layers}
    return [f"{layer}scale" for layer, weight in weights.items() if weight and weight.dtype.itemsize == 1]


def _unreadable(path: Path, tool: str, evidence: str) -> MisfitError:
    return MisfitError(
        f"{path} seems to be quantized by {tool}, since it holds {evidence}. dqc cannot read that format: start from "
        "the original weights. To score it, load it with that tool, and give the live pipeline to dqc.compare."
    )
