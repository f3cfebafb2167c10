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


def video_with_sound():
    """LTX-2, which denoises its sound with a deep copy of its scheduler."""
    from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.Gemma3TextConfig(vocab_size=128, num_key_value_heads=1, head_dim=8, **sizes)
    heads = {
        f"{kind}_connector_{key}": value
        for kind in ("video", "audio")
        for key, value in {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}.items()
    }
    registers = {f"{kind}_connector_num_learnable_registers": None for kind in ("video", "audio")}
    transformer = diffusers.LTX2VideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=8,
        cross_attention_dim=16,
        audio_in_channels=4,
        audio_out_channels=4,
        audio_num_attention_heads=2,
        audio_attention_head_dim=4,
        audio_cross_attention_dim=8,
        num_layers=1,
        caption_channels=16,
    )
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8,),
        decoder_block_out_channels=(8,),
        down_block_types=("LTX2VideoDownBlock3D",),
        layers_per_block=(1, 1),
        decoder_layers_per_block=(1, 1),
        spatio_temporal_scaling=(True,),
        decoder_spatio_temporal_scaling=(True,),
        decoder_inject_noise=(False, False),
        downsample_type=("spatial",),
        upsample_residual=(False,),
        upsample_factor=(1,),
        patch_size=1,
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(
        base_channels=4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8, resolution=32
    )
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        audio_vae=audio_vae,
        text_encoder=transformers.Gemma3ForCausalLM(text).eval(),
        tokenizer=toy().tokenizer_2,
        connectors=LTX2TextConnectors(caption_channels=16, text_proj_in_factor=2, **heads, **registers),
        transformer=transformer,
        vocoder=LTX2Vocoder(16, 8, 2, [4], [2], [3], [[1]]),
    )


def modular():
    pipe = diffusers.FluxAutoBlocks().init_pipeline()
    pipe.update_components(**{name: own for name, own in toy().components.items() if own is not None})
    return pipe
