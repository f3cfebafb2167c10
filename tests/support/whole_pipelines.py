"""MiniMax-H3, LTX-2, Wan 2.2 and Qwen-Image-Edit, whole and as small as they run, with random weights."""

from unittest.mock import patch

import diffusers
import tokenizers
import torch
import transformers

from tests.support import pipelines

H3_ARGUMENTS = {"height": 32, "width": 32, "num_frames": 22}
H3_SOUND_RATE = 8000
# Qwen's special tokens, by the config's key for each.
MARKS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def qwen_parts(layers):
    """A tokenizer that spells, the ids of its marks, and the config of a language model for it."""
    vocabulary = {byte: place for place, byte in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens([*MARKS.values(), "<|im_start|>", "<|im_end|>"], special_tokens=True)
    language = {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": layers,
        "hidden_size": 8,
        "intermediate_size": 8,
        "head_dim": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
    }
    return tokenizer, {key: tokenizer.convert_tokens_to_ids(mark) for key, mark in MARKS.items()}, language


def picture_processor(side):
    return transformers.Qwen2VLImageProcessor(
        patch_size=side, size={"shortest_edge": (2 * side) ** 2, "longest_edge": (4 * side) ** 2}
    )


def small_h3_allowed():
    """Build and run H3 inside this. It would insist on five seconds, and on 50 layers of its text encoder."""
    return patch.multiple(diffusers.MiniMaxH3ModularPipeline, min_duration=0.0, text_encoder_layer=1)


def h3_denoiser():
    return diffusers.MiniMaxH3Transformer3DModel(
        num_layers=2,
        num_refiner_layers=1,
        num_attention_heads=1,
        attention_head_dim=32,
        hidden_size=32,
        ffn_dim=32,
        in_channels=2,
        audio_in_channels=2,
        text_dim=8,
        freq_dim=8,
        rope_freq_dim=4,
        time_embed_hidden_dim=8,
        time_embed_dim=8,
    ).eval()


def h3():
    """Modular only. It has a second denoiser for references, a scheduler for its sound, and `weight_norm`."""
    torch.manual_seed(0)
    pipe = diffusers.MiniMaxH3Blocks().init_pipeline()
    tokenizer, marks, language = qwen_parts(layers=pipe.text_encoder_layer + 1)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 8}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
    encoder = transformers.Qwen3VLConfig(text_config=language, vision_config=vision, **marks)
    latents = {"latent_channels": 2, "latents_mean": [0.0, 0.0], "latents_std": [1.0, 1.0]}
    vae = diffusers.AutoencoderKLMiniMaxH3(
        block_out_channels=[2] * 6,
        layers_per_block=1,
        norm_num_groups=1,
        decoder_num_layers=1,
        decoder_num_attention_heads=1,
        decoder_attention_head_dim=32,
        **latents,
    )
    audio_vae = diffusers.AutoencoderKLMiniMaxH3Audio(
        sampling_rate=H3_SOUND_RATE,
        encoder_dim=2,
        encoder_rates=[10, 20],
        latent_dim=8,
        num_attention_heads=1,
        decoder_dim=4,
        decoder_rates=[20, 10],
        decoder_kernel_sizes=[20, 10],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1]],
        **latents,
    )
    pipe.update_components(
        text_encoder=transformers.Qwen3VLForConditionalGeneration(encoder).eval(),
        tokenizer=tokenizer,
        processor=transformers.Qwen3VLProcessor(picture_processor(16), tokenizer, transformers.Qwen3VLVideoProcessor()),
        transformer=h3_denoiser(),
        transformer_ref=h3_denoiser(),
        vae=vae.eval(),
        audio_vae=audio_vae.eval(),
        scheduler=diffusers.MiniMaxH3Scheduler(shift=12.0),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
    )
    return pipe


def ltx_2():
    return pipelines.video_with_sound()


def wan_2_2():
    """One denoiser takes the noisy steps, and another the rest."""
    parts = pipelines.video().components
    parts["transformer_2"] = diffusers.WanTransformer3DModel.from_config(parts["transformer"].config)
    return diffusers.WanPipeline(**parts, boundary_ratio=0.55)


def as_modular(standard, blocks):
    pipe = blocks.init_pipeline()
    pipe.update_components(**{name: part for name, part in standard.components.items() if part is not None})
    return pipe


def ltx_2_modular():
    return as_modular(ltx_2(), diffusers.LTX2AutoBlocks())


def wan_2_2_modular():
    return as_modular(wan_2_2(), diffusers.Wan22Blocks())


def qwen_image_edit():
    torch.manual_seed(0)
    tokenizer, marks, language = qwen_parts(layers=1)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 8}
    encoder = transformers.Qwen2_5_VLConfig(text_config=language, vision_config=vision, **marks)
    transformer = diffusers.QwenImageTransformer2DModel(
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        axes_dims_rope=(4, 6, 6),
        in_channels=8,
        out_channels=2,
        joint_attention_dim=8,
    )
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=4, z_dim=2, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 2, latents_std=[1.0] * 2
    )
    return diffusers.QwenImageEditPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae.eval(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(encoder).eval(),
        tokenizer=tokenizer,
        processor=transformers.Qwen2VLProcessor(picture_processor(14), tokenizer, transformers.Qwen2VLVideoProcessor()),
        transformer=transformer.eval(),
    )
