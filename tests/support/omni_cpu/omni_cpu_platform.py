"""A CPU as one of Omni's platforms. Workers meet through a file, and talk over gloo on loopback."""

import os

import torch
from omni_cpu_kernels import supply_cpu_kernels
from vllm.platforms.cpu import CpuPlatform
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum

MEMORY = 8 << 30
# What Omni asks of an accelerator, and a CPU's answer.
ANSWERS = {
    "get_torch_device": torch.device("cpu"),
    "get_device_count": 2,
    "get_device_version": None,
    "get_free_memory": MEMORY,
    "get_device_memory": (MEMORY, MEMORY),
    "supports_torch_inductor": True,
    **dict.fromkeys(("is_available", "is_initialized"), False),
    **dict.fromkeys(("max_memory_reserved", "max_memory_allocated"), 0),
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")),
}


def send_outputs_without_a_stream():
    """A worker in a process of its own copies its pictures out on an accelerator's side stream."""
    from vllm_omni.diffusion.worker import diffusion_worker as omni

    def send(worker):
        for output, name, _ in iter(worker._async_output_queue.get, None):
            omni.pack_diffusion_output_shm(output)
            ready = omni.AsyncDiffusionOutput(omni.AsyncOutputKind.OUTPUT_READY, async_output_id=name, output=output)
            worker._enqueue_result(ready)

    omni.WorkerProc._async_output_loop = send


class Platform(OmniPlatform, CpuPlatform):
    _omni_enum = OmniPlatformEnum.OOT
    dist_backend = "gloo"
    device_control_env_var = "OMNI_ON_CPU_DEVICES"

    @classmethod
    def get_diffusion_attn_backend_cls(cls, selected_backend, *unused, **unused_keys):
        from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum
        from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl

        SDPAImpl.forward = SDPAImpl.forward_cuda  # It calls only torch, but Omni dispatches to it by platform.
        return DiffusionAttentionBackendEnum[(selected_backend or "torch_sdpa").upper()].get_path()

    @classmethod
    def init_diffusion_worker_vllm_config(cls, vllm_config):
        send_outputs_without_a_stream()
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo", f"file://{os.environ['OMNI_ON_CPU_RENDEZVOUS']}", **place)

    @classmethod
    def init_diffusion_model_runner_runtime(cls, vllm_config, od_config, device):
        supply_cpu_kernels()


for name, answer in ANSWERS.items():
    setattr(Platform, name, classmethod(lambda *unused, answer=answer, **unused_keys: answer))
