"""An untrained FluxPipeline of real classes, small enough to train on a CPU."""

from __future__ import annotations

from string import ascii_lowercase

from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, T5Config, T5EncoderModel, T5Tokenizer

from training.scenes import COLORS, GROUNDS, POSITIONS, SHAPES, TEXTURES

PROMPT_TOKENS = 16
LATENT_CHANNELS = 8
TEXT_WIDTH = 64
WORDS = sorted({*" ".join(["a at the on", *COLORS, *TEXTURES, *SHAPES, *POSITIONS, *GROUNDS]).split()})


def build_pipeline() -> FluxPipeline:
    clip_tokenizer, t5_tokenizer = _clip_tokenizer(), _t5_tokenizer()
    clip = CLIPTextConfig(
        vocab_size=len(clip_tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=PROMPT_TOKENS,
        bos_token_id=clip_tokenizer.bos_token_id,
        eos_token_id=clip_tokenizer.eos_token_id,
        pad_token_id=clip_tokenizer.pad_token_id,
    )
    t5 = T5Config(
        vocab_size=len(t5_tokenizer),
        d_model=TEXT_WIDTH,
        d_kv=32,
        d_ff=2 * TEXT_WIDTH,
        num_layers=1,
        num_heads=2,
        dropout_rate=0.0,
        feed_forward_proj="gated-gelu",
    )
    transformer = FluxTransformer2DModel(
        in_channels=4 * LATENT_CHANNELS,
        num_layers=2,
        num_single_layers=4,
        attention_head_dim=32,
        num_attention_heads=4,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        axes_dims_rope=(4, 14, 14),
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 32, 32),
        layers_per_block=1,
        latent_channels=LATENT_CHANNELS,
        norm_num_groups=2,
        sample_size=64,
        use_quant_conv=False,
        use_post_quant_conv=False,
        mid_block_add_attention=False,
    )
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=2.0),
        vae=vae,
        text_encoder=CLIPTextModel(clip),
        tokenizer=clip_tokenizer,
        text_encoder_2=T5EncoderModel(t5),
        tokenizer_2=t5_tokenizer,
        transformer=transformer,
    )


def _clip_tokenizer() -> CLIPTokenizer:
    """Letters, and the merges that build each caption word from its end."""
    merges: dict[tuple[str, str], None] = {}
    for length in range(2, max(map(len, WORDS)) + 1):
        for word in WORDS:
            if len(word) >= length:
                merges[word[-length], word[-length + 1 :] + "</w>"] = None
    letters = [letter + end for letter in ascii_lowercase for end in ("", "</w>")]
    tokens = [*letters, *("".join(merge) for merge in merges), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=list(merges), model_max_length=PROMPT_TOKENS)


def _t5_tokenizer() -> T5Tokenizer:
    special = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
    words = [("▁" + word, -1.0) for word in WORDS]
    letters = [(letter, -10.0) for letter in "▁" + ascii_lowercase]
    return T5Tokenizer(vocab=special + words + letters, extra_ids=0, model_max_length=512)
