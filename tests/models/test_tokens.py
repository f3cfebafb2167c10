"""Which tokens are the picture's. The oracle: in the first layer, exactly their keys change when the picture does."""

import diffusers
import pytest
import torch

import dqc
from dqc.models.tokens import LAYOUTS
from dqc.speedups import sparse_calls
from tests.support.families import DUAL, FAMILIES, HEADS
from tests.support.pipelines import video_with_sound
from tests.support.whole_pipelines import h3_denoiser

r = torch.randn
EVERYTHING, FIRST_EIGHT, LATER_FRAMES = ..., (slice(None), slice(8)), (slice(None), slice(None), slice(1, None))
ONE_LAYER = {**HEADS, "num_layers": 1}


def family(name, made=EVERYTHING, config=None, **inputs):
    """A model, its inputs, and the part of its latents that it is making."""
    known = FAMILIES[name]
    return known.model_class(**known.small | (config or {})), known.inputs() | inputs, made


def positions(axes, reference):
    """Eight tokens of a picture, and four of a reference."""
    return torch.cat([torch.tensor([0.0] * 8 + [reference] * 4)[:, None], r(12, axes - 1)], 1)


def chroma():
    config = {**DUAL, "axes_dims_rope": (4, 6, 6), "approximator_num_channels": 16, "approximator_hidden_dim": 8}
    inputs = FAMILIES["FLUX.1"].inputs() | {"img_ids": positions(3, 0)}
    del inputs["pooled_projections"]
    return diffusers.ChromaTransformer2DModel(**config), inputs, EVERYTHING


def hunyuan_video_15():
    widths = {"text_embed_dim": 32, "text_embed_2_dim": 8, "image_embed_dim": 8, "in_channels": 4, "out_channels": 4}
    model = diffusers.HunyuanVideo15Transformer3DModel(**ONE_LAYER, **widths, rope_axes_dim=(4, 6, 6))
    inputs = {"hidden_states": r(1, 4, 2, 2, 3), "timestep": torch.ones(1), "image_embeds": r(1, 2, 8)}
    inputs |= {"encoder_hidden_states": r(1, 5, 32), "encoder_attention_mask": torch.ones(1, 5)}
    inputs |= {"encoder_hidden_states_2": r(1, 3, 8), "encoder_attention_mask_2": torch.ones(1, 3)}
    return model, inputs, EVERYTHING


def cogvideox():
    model = diffusers.CogVideoXTransformer3DModel(**ONE_LAYER, text_embed_dim=32, time_embed_dim=8, sample_frames=1)
    inputs = {"hidden_states": r(1, 2, 16, 4, 6), "encoder_hidden_states": r(1, 226, 32), "timestep": torch.ones(1)}
    return model, inputs, EVERYTHING


def minimax_h3(reference_timestep):
    """Text, a reference's three rows, sound, and then the video."""
    inputs = {"hidden_states": r(1, 9, 8), "audio_hidden_states": r(1, 4, 2), "encoder_hidden_states": r(1, 5, 8)}
    inputs |= {"text_indices": torch.arange(5), "audio_indices": torch.arange(8, 12), "position_ids": r(18, 3)}
    inputs["video_indices"] = torch.tensor([5, 6, 7, *range(12, 18)])
    inputs["token_tags"] = torch.tensor([1] * 5 + [0] * 3 + [2] * 4 + [0] * 6)
    inputs["timestep"] = torch.tensor([0.2, 0.4, 0.999])
    inputs["timestep_indices"] = torch.tensor([0] * 5 + [reference_timestep] * 3 + [1] * 4 + [0] * 6)
    return h3_denoiser(), inputs, (slice(None), slice(3, None))


def ltx_2():
    model = video_with_sound().transformer
    config, timesteps = model.config, torch.tensor([[0.0] * 4 + [500.0] * 8])
    inputs = {"hidden_states": r(1, 12, config.in_channels), "audio_hidden_states": r(1, 12, config.audio_in_channels)}
    inputs |= dict.fromkeys(["encoder_hidden_states", "audio_encoder_hidden_states"], r(1, 12, config.caption_channels))
    inputs |= {"timestep": timesteps, "audio_timestep": torch.ones(1), "audio_num_frames": 12}
    return model, inputs | {"num_frames": 3, "height": 2, "width": 2}, (slice(None), slice(4, None))


CASES = {
    "FLUX.1 Kontext": lambda: family("FLUX.1", FIRST_EIGHT, img_ids=positions(3, 1)),
    "FLUX.2": lambda: family("FLUX.2", FIRST_EIGHT, img_ids=positions(4, 10)[None]),
    "Chroma": chroma,
    "Qwen-Image": lambda: family("Qwen-Image"),
    "Qwen-Image-Edit": lambda: family("Qwen-Image", FIRST_EIGHT, img_shapes=[[(1, 2, 4), (1, 2, 2)]]),
    "SD3": lambda: family("SD3"),
    "Z-Image": lambda: family(
        "Z-Image", x=[r(16, 1, 8, 16), r(16, 1, 16, 16)], cap_feats=[r(40, 32), r(5, 32)], t=torch.ones(2)
    ),
    "HunyuanVideo": lambda: family("HunyuanVideo"),
    "HunyuanVideo I2V": lambda: family("HunyuanVideo", LATER_FRAMES, {"image_condition_type": "token_replace"}),
    "HunyuanVideo 1.5": hunyuan_video_15,
    "CogVideoX": cogvideox,
    "MiniMax-H3": lambda: minimax_h3(2),
    "MiniMax-H3, as noisy as its reference": lambda: minimax_h3(0),
    "Wan 2.1": lambda: family("Wan 2.1"),
    "Wan 2.2 TI2V": lambda: family("Wan 2.2 TI2V", LATER_FRAMES, timestep=torch.tensor([[0.0] * 6 + [900.0] * 6])),
    "LTX-Video": lambda: family("LTX-Video"),
    "LTX-2": ltx_2,
    "PixArt": lambda: family("PixArt"),
    "SDXL": lambda: family("SDXL"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_tokens_that_may_be_summarized_are_those_of_the_picture_being_made(name, monkeypatch):
    model, inputs, made = CASES[name]()
    calls, attend = [], sparse_calls.sparse_attention
    monkeypatch.setattr(sparse_calls, "sparse_attention", lambda *call: calls.append(call) or attend(*call))
    expected = model.eval()(**inputs, return_dict=False)
    plan = dqc.quantize(model, {"method": "none", "sparse_attention": 0.25})
    torch.testing.assert_close(model(**inputs, return_dict=False), expected)  # It is far too short to skip anything.

    layers = [row.name for row in plan if row.method == "sparse"]
    assert len(calls) == len(layers) > 0
    assert not [name for name in layers if any(word in name for word in ("attn2", "audio", "refiner"))]
    assert all(call[7].shape[1] in (1, call[1].shape[2]) for call in calls)
    keys, is_picture = calls[0][1], calls[0][7]
    latents = next(inputs[name] for name in ("hidden_states", "x", "sample") if name in inputs)
    for sample in latents if isinstance(latents, list) else [latents]:
        sample[made] = torch.randn_like(sample[made])
    model(**inputs)
    has_changed = (calls[len(layers)][1] - keys).abs().amax((1, 3)) > 1e-4
    assert torch.equal(is_picture.expand_as(has_changed), has_changed)


def test_every_listed_class_is_one_of_diffusers():
    assert [name for name in LAYOUTS if not hasattr(diffusers, name)] == []
