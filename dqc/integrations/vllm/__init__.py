"""The quantization method `dqc` for vLLM and vLLM-Omni. See docs/vllm.md."""

import logging


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point `vllm.general_plugins`."""
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, register_quantization_config

    from dqc.integrations.vllm.config import DqcQuantizationConfig

    if "dqc" not in QUANTIZATION_METHODS:
        register_quantization_config("dqc")(DqcQuantizationConfig)


def register_with_omni() -> None:
    """vLLM-Omni calls this in each of its processes, through the entry point `vllm_omni.general_plugins`."""
    from dqc.integrations.vllm.omni import extend_loader

    # The server raises the root logger to ERROR, which would hide every warning of dqc's.
    ours = logging.getLogger("dqc")
    ours.setLevel(ours.level or logging.WARNING)
    register()
    extend_loader()
