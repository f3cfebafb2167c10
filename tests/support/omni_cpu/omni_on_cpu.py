"""Plugins with which vLLM-Omni's whole server runs on a CPU. Put this folder on PYTHONPATH."""


def platform_name():
    return "omni_cpu_platform.Platform"


def keep_small_and_local():
    """The warm-up picture shrinks to the toy's size, and a free port is not probed for on every interface."""
    from vllm_omni.diffusion import data
    from vllm_omni.diffusion.diffusion_engine import DiffusionEngine

    make_request = DiffusionEngine._make_dummy_request
    DiffusionEngine._make_dummy_request = lambda engine, **keys: make_request(
        engine, **keys | {"height": 64, "width": 64}
    )
    data.is_port_available = lambda port: True
