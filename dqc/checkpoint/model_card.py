"""The README.md of a checkpoint, in the hub's model card format."""

from __future__ import annotations

import re

import yaml

from dqc import __version__
from dqc.checkpoint.manifest import Provenance

MODEL_CARD = "README.md"
# `--format` -> how its own reader opens it.
_OTHER_READERS = {
    "vllm-omni": "vLLM-Omni serves it without dqc: `vllm serve PATH --omni`.",
    "modelopt": "It has NVIDIA ModelOpt's layout, which vLLM-Omni serves without dqc: `vllm serve PATH --omni`.",
    "compressed-tensors": "It has the compressed-tensors layout, so that package's readers open it without dqc.",
    "comfyui": "ComfyUI loads the `.safetensors` file without dqc: put it in `models/diffusion_models`.",
}


def model_card(provenance: Provenance, layout: str = "dqc") -> str:
    base = provenance.base_model
    metadata = {"base_model": base, "base_model_relation": "quantized"} if base else {}
    blocks = [
        f"---\n{_yaml(metadata | {'library_name': 'diffusers', 'tags': ['dqc', 'quantized']})}---",
        f"# A quantized diffusion model\n\nWritten by dqc {__version__}. The licence of the base model applies.",
    ]
    if not base or "/" not in base:
        blocks.append("Before you upload it, set `base_model` above to the base model's hub id.")
    if provenance.recipe:
        blocks += ["## Recipe", _fenced(_yaml(provenance.recipe), "yaml")]
    if provenance.loras:
        blocks += ["## Merged LoRAs", _fenced(_yaml(provenance.loras), "yaml")]
    usage = 'import dqc\n\nmodel = dqc.load("PATH", device="cuda")  # This folder, or its hub id.\n'
    if layout == "comfyui":
        usage = 'import dqc\n\nmodel = dqc.load("FILE.safetensors", config="BASE_MODEL", device="cuda")\n'
    blocks += ["## Loading", _OTHER_READERS.get(layout, ""), _fenced(usage, "python")]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _fenced(text: str, language: str) -> str:
    """The fence is longer than any run of backticks in the user's names and patterns."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
