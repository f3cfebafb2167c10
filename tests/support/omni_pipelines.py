"""Small pipelines that both diffusers and vLLM-Omni load, and Omni's own, run in this process."""

from contextlib import contextmanager

import diffusers
import torch

from dqc.integrations.vllm import register_with_omni
from tests.support import whole_pipelines
from tests.support.omni_cpu.omni_cpu_kernels import supply_cpu_kernels
from tests.support.sparse import reference_always_wins

# Omni's Wan reads neither from its folder.
WAN_FLAGS = {"flow_shift": 1.0, "boundary_ratio": 0.55}


def qwen_image():
    parts = whole_pipelines.qwen_image_edit().components
    del parts["processor"]
    return diffusers.QwenImagePipeline(**parts)


def omnis_wan_scheduler():
    """The one that Omni's Wan runs under `WAN_FLAGS`."""
    from vllm_omni.diffusion.models.schedulers import FlowUniPCMultistepScheduler

    return FlowUniPCMultistepScheduler(shift=1.0)


def short_attention_is_sparse(monkeypatch):
    """From 256 tokens on, and with no race. Returns a list that gets the sparsity of each sparse call."""
    for module in ("dqc.backends.attention.sparse", "dqc.speedups.sparse_calls"):
        monkeypatch.setattr(f"{module}.LEAST_TOKENS", 256)
    return reference_always_wins(monkeypatch)


def loader_for(options):
    from vllm.config import LoadConfig
    from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader

    return DiffusersPipelineLoader(LoadConfig(), options)


@contextmanager
def in_a_worker(options):
    from vllm_omni.diffusion.config import set_current_diffusion_config
    from vllm_omni.diffusion.forward_context import set_forward_context

    supply_cpu_kernels()
    with set_current_diffusion_config(options), set_forward_context(omni_diffusion_config=options):
        yield


class Worker:
    """What a server's worker does with a pipeline, in FP32."""

    def __init__(self, folder, recipe=None, **flags):
        from vllm_omni.diffusion.data import OmniDiffusionConfig

        register_with_omni()
        flags = {"quantization_config": recipe and {"method": "dqc", "recipe": recipe}} | WAN_FLAGS | flags
        self.options = OmniDiffusionConfig(model=str(folder), dtype=torch.float32, **flags)
        self.options.enrich_config()
        with in_a_worker(self.options):
            self.pipeline = loader_for(self.options).load_model("cpu")

    def make(self, prompts, negative_prompt=None, request_id="request", **settings):
        """One batch of requests, all with the seed 0. Returns their pixels, from -1 to 1."""
        from vllm_omni.diffusion.request import OmniDiffusionRequest
        from vllm_omni.diffusion.worker.request_batch import DiffusionRequestBatch
        from vllm_omni.inputs.data import OmniDiffusionSamplingParams

        def request(number, prompt):
            sampling = OmniDiffusionSamplingParams(generator=torch.Generator().manual_seed(0), **settings)
            texts = {"prompt": prompt, "negative_prompt": negative_prompt}
            return OmniDiffusionRequest(texts, sampling, f"{request_id}{number or ''}")

        with in_a_worker(self.options), torch.inference_mode():
            outputs = self.pipeline.forward(DiffusionRequestBatch([request(*pair) for pair in enumerate(prompts)]))
        return torch.cat([output.media.video.tensor if output.media else output.output for output in outputs])
