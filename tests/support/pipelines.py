"""Real pipelines of each kind at small sizes, with random weights."""

import diffusers
import torch
import transformers

from tests.support.models import toy, unet


def unconditional():
    return diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())


def image_to_image():
    return diffusers.FluxImg2ImgPipeline(**toy().components)


def class_conditional():
    torch.manual_seed(0)
    transformer = diffusers.DiTTransformer2DModel(
        sample_size=8, num_layers=2, attention_head_dim=8, num_attention_heads=2, out_channels=8
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    pipe = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler())
    pipe.register_to_config(id2label={0: "tench", 1: "goldfish, carp"})
    return pipe


def video():
    torch.manual_seed(0)
    config = transformers.UMT5Config(vocab_size=128, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=32, freq_dim=32, ffn_dim=32, num_layers=2
    )
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    return diffusers.WanPipeline(
        tokenizer=toy().tokenizer_2,
        text_encoder=transformers.UMT5EncoderModel(config),
        transformer=transformer,
        vae=vae,
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    )
