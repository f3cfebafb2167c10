"""The recipes that each foreign layout holds."""

import dqc
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_FLUX
from tests.support.models import CALIBRATION

STATIC = {"static_activations": True}
EXPORTS = {
    "vllm-omni int8": {"method": "int8"},
    "vllm-omni fp8": {"method": "fp8"},
    "vllm-omni fp8-static": {"method": "fp8", **STATIC},
    "vllm-omni fp8-block": {"method": "fp8", "granularity": "block"},
    "vllm-omni mxfp8": {"method": "mxfp8"},
    "vllm-omni mxfp4": {"method": "mxfp4"},
    "vllm-omni mxfp4-dual": {"method": "mxfp4", "dual_scale": True},
    "modelopt fp8": {"method": "fp8"},
    "modelopt fp8-static": {"method": "fp8", **STATIC},
    "modelopt nvfp4": {"method": "nvfp4"},
    "modelopt nvfp4-weight-only": {"method": "nvfp4", "activations": "none"},
    "compressed-tensors int8": {"method": "int8"},
    "compressed-tensors fp8-static": {"method": "fp8", "granularity": "tensor", **STATIC},
    # Its decompressor takes a single column of block scales for channel scales, so only wide layers.
    "compressed-tensors fp8-block": {"method": "fp8", "granularity": "block", "include": "*blocks.*.proj_out"},
    "compressed-tensors mixed": {"method": "mxfp4", "overrides": {"*.proj_out": "fp8", "*.to_v": "mxfp8"}},
    "compressed-tensors nvfp4": {"method": "nvfp4"},
}


def export(case, out):
    """The toy pipeline, in the case's layout."""
    recipe = dqc.Recipe.of(EXPORTS[case] | {"calibration": CALIBRATION | {"steps": 2}})
    return quantize_files(TOY_FLUX, recipe, out, layout=case.split()[0])
