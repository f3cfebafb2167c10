"""SGLang's own loaders, models and denoising loop on a CPU, with gloo on loopback. Import this before SGLang."""

import os

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}

import diffusers
import torch
from sglang.multimodal_gen.configs.pipeline_configs import flux, qwen_image, wan
from sglang.multimodal_gen.configs.sample.flux import FluxSamplingParams
from sglang.multimodal_gen.runtime import pipelines_core
from sglang.multimodal_gen.runtime.distributed import parallel_state
from sglang.multimodal_gen.runtime.entrypoints.utils import prepare_request
from sglang.multimodal_gen.runtime.loader.component_loaders.transformer_loader import TransformerLoader
from sglang.multimodal_gen.runtime.managers.forward_context import set_forward_context
from sglang.multimodal_gen.runtime.platforms.plugins import apply_plugin_hooks
from sglang.multimodal_gen.runtime.server_args import server_args

from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX
from tests.support.folding import with_slow_waves

server_args.is_port_available = lambda port: True  # It binds every interface, and nothing here listens.


def start(rendezvous, ranks=1):
    """As a worker does, which finds dqc by its entry point."""
    apply_plugin_hooks()
    parallel_state.maybe_init_distributed_environment_and_model_parallel(
        ranks, 1, distributed_init_method=f"file://{rendezvous}"
    )


def arguments(config=flux.FluxPipelineConfig, model_path=TOY_FLUX, **flags):
    """In FP32, so that the two libraries' arithmetic differs far less than two recipes do."""
    pipeline_config = config()
    pipeline_config.dit_precision = "fp32"
    flags = {"dit_cpu_offload": False} | flags
    parsed = server_args.ServerArgs(model_path=str(model_path), pipeline_config=pipeline_config, **flags)
    server_args.set_global_server_args(parsed)
    return parsed


def load(folder, config=flux.FluxPipelineConfig, **flags):
    return TransformerLoader().load(str(folder), arguments(config, **flags), "transformer", "diffusers")[0]


def toy_pipeline(model_path=TOY_FLUX, **flags):
    parsed = arguments(model_path=model_path, pipeline_class_name="FluxPipeline", **flags)
    config = parsed.pipeline_config
    config.text_encoder_precisions, config.vae_precision = ("fp32", "fp32"), "fp32"
    for options in config.text_encoder_extra_args:
        options["max_length"] = TOY_ARGUMENTS["max_sequence_length"]
    return pipelines_core.build_pipeline(parsed)


def picture(pipeline, prompt="a red striped circle at the top left on sand", steps=8, is_warmup=False, **options):
    options = {"num_inference_steps": steps, "seed": 0, "generator_device": "cpu"} | options
    request = prepare_request(pipeline.server_args, FluxSamplingParams(prompt=prompt, **TOY_ARGUMENTS, **options))
    request.is_warmup = is_warmup
    return pipeline.forward(request, pipeline.server_args).output.view(1, 3, 64, 64)


def inputs(*shapes):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def positions(axes):
    return torch.cat([torch.zeros(8, axes), torch.arange(16.0 * axes).view(16, axes) % 5])


def run_flux(model, in_sglang):
    (x, text, pooled), ids = inputs((1, 16, 32), (1, 8, 64), (1, 64)), positions(3)
    if in_sglang:
        return model(x, text, pooled, torch.tensor([500.0]), freqs_cis=model.rotary_emb(ids))
    return model(x, text, pooled, torch.tensor([0.5]), ids[8:], ids[:8])


def run_flux_2(model, in_sglang):
    (x, text), ids = inputs((1, 16, 128), (1, 8, 64)), positions(4)
    if in_sglang:
        return model(x, text, torch.tensor([500.0]), torch.ones(1), freqs_cis=model.rotary_emb(ids))
    return model(x, text, torch.tensor([0.5]), ids[8:], ids[:8], torch.ones(1))


def run_wan(model, in_sglang):
    x, text = inputs((1, 16, 2, 4, 6), (1, 8, 64))
    return model(hidden_states=x, encoder_hidden_states=text, timestep=torch.tensor([500.0]))


def run_qwen(model, in_sglang):
    (x, text), shapes = inputs((1, 16, 64), (1, 8, 64)), [[(1, 4, 4)]]
    if not in_sglang:
        return model(x, text, timestep=torch.tensor([0.5]), img_shapes=shapes)
    angles = tuple(torch.cat([turn.real, turn.imag], -1) for turn in model.rotary_emb(shapes, [8], x.device))
    return model(x, text, timestep=torch.tensor([500.0]), img_shapes=shapes, txt_seq_lens=[8], freqs_cis=angles)


SIZES = {"num_attention_heads": 2, "num_layers": 1}
# Name -> SGLang's config, diffusers' model, and one call of either library's model.
FAMILIES = {
    "FLUX.1": (
        flux.FluxPipelineConfig,
        lambda: diffusers.FluxTransformer2DModel.from_pretrained(TOY_FLUX / "transformer"),
        run_flux,
    ),
    "FLUX.2": (
        flux.Flux2PipelineConfig,
        lambda: diffusers.Flux2Transformer2DModel(num_single_layers=1, joint_attention_dim=64, **SIZES),
        run_flux_2,
    ),
    "Wan": (wan.WanT2V480PConfig, lambda: diffusers.WanTransformer3DModel(ffn_dim=768, text_dim=64, **SIZES), run_wan),
    "Qwen-Image": (
        qwen_image.QwenImagePipelineConfig,
        lambda: with_slow_waves(diffusers.QwenImageTransformer2DModel(joint_attention_dim=64, **SIZES)),  # It folds.
        run_qwen,
    ),
}


def saved(family, folder):
    torch.manual_seed(0)
    FAMILIES[family][1]().save_pretrained(folder)
    return folder


def output(family, model):
    with set_forward_context(current_timestep=0, attn_metadata=None):
        result = FAMILIES[family][2](model, in_sglang=not isinstance(model, diffusers.ModelMixin))
    return getattr(result, "sample", result)
