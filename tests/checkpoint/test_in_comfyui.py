"""dqc's exports, opened and run by real ComfyUI, beside the original model and dqc's own reading of the file."""

from typing import ClassVar

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional as F

import dqc
from dqc.checkpoint.foreign.comfy_models import comfy_tensors
from dqc.loading.file_to_file import quantize_files
from dqc.models.classes import build_on_meta
from tests.support import comfyui
from tests.support.models import relative_error
from tests.support.newer_families import build, saved_for_export, shaken
from tests.support.text_encoders import T5, TEXT_ENCODERS, build_encoder, encoded, saved_with_tokenizers

pytestmark = comfyui.needs_comfyui
# Of the output, with room to spare.
ERRORS = {"fp8": 0.04, "int8": 0.02, "mxfp8": 0.04, "nvfp4": 0.12, "w4a8": 0.1, "w6a8": 0.03}
SIGMA = torch.tensor([0.75])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def joined(outputs):
    return torch.cat([output.flatten() for output in outputs])


def grid(side, axes):
    ids = torch.zeros(side, side, axes)
    ids[..., 1], ids[..., 2] = torch.arange(side)[:, None], torch.arange(side)
    return ids.flatten(0, 1)


def patches(latent):
    return F.pixel_unshuffle(latent, 2).flatten(2).transpose(1, 2)


class Flux:
    sizes = None
    latent, text, pooled = noise(1, 16, 8, 8), noise(1, 7, 64), noise(1, 768)

    def build(self):
        depths = {"num_layers": 1, "num_single_layers": 1}
        return shaken(diffusers.FluxTransformer2DModel(**depths, num_attention_heads=1, joint_attention_dim=64))

    def ours(self, model, _):
        return model(patches(self.latent), self.text, self.pooled, SIGMA, grid(4, 3), torch.zeros(7, 3)).sample

    def theirs(self, model):
        return patches(model(self.latent, SIGMA, self.text, self.pooled))


class Wan:
    sizes = None
    latent, text = noise(1, 16, 2, 4, 4), noise(1, 7, 4096)

    def build(self):
        return shaken(diffusers.WanTransformer3DModel(num_attention_heads=1, num_layers=1, ffn_dim=256))

    def ours(self, model, _):
        return model(self.latent, 1000 * SIGMA, self.text).sample

    def theirs(self, model):
        return model(self.latent, 1000 * SIGMA, self.text)


class Krea2:
    sizes: ClassVar = {"heads": 2, "kvheads": 1, "txtheads": 2, "txtkvheads": 2}
    latent, text = noise(1, 16, 8, 8), noise(1, 7, 3, 32)

    def build(self):
        return build("Krea 2", intermediate_size=128, text_intermediate_size=128)

    def ours(self, model, _):
        return model(patches(self.latent), self.text, SIGMA, torch.cat([torch.zeros(7, 3), grid(4, 3)])).sample

    def theirs(self, model):
        return patches(model(self.latent, SIGMA, self.text.flatten(2)))


class H3:
    sizes = None
    video, audio, text = noise(1, 24, 2, 4, 4), noise(1, 32, 2, 3), noise(1, 7, 64)

    def build(self):
        return build("MiniMax-H3")

    def ours(self, model, _):
        minimax = comfyui.start().ldm.minimax.model
        layout = minimax.PackedLayout(7, 2, 4, 4, 3)
        times = 1 - torch.cat([SIGMA, minimax.time_shift_sigma(SIGMA, 12, 3)])
        tags = torch.tensor([1] * 7 + [2] * 6 + [0] * 8)
        rows = minimax.patchify_video(self.video)[None], minimax.pack_audio(self.audio)[None], self.text
        places = layout.position_ids, layout.img_pos, layout.audio_pos, torch.arange(7)
        return joined(model(*rows, times, (tags == 2).long(), tags, *places, return_dict=False))

    def theirs(self, model):
        minimax = comfyui.start().ldm.minimax.model
        video, audio = model([self.video, self.audio], 1000 * SIGMA, self.text)
        return -joined([minimax.patchify_video(video), minimax.pack_audio(audio)])


class LTX2:
    """From the projected text on, so with the connectors."""

    sizes, family = None, "LTX-2"
    video, audio, text = noise(1, 8, 2, 3, 3), noise(1, 8, 5, 16), noise(1, 7, 32)

    def build(self):
        return build(self.family, audio_in_channels=128, audio_out_channels=128)

    def ours(self, model, folder):
        connectors = diffusers.LTX2TextConnectors.from_pretrained(folder / "connectors")
        padded, mask = F.pad(self.text, (0, 0, 0, 1017)), F.pad(torch.zeros(1, 1, 1, 7), (0, 1017), value=-1e9)
        texts = [connector(padded, mask)[0] for connector in (connectors.video_connector, connectors.audio_connector)]
        sizes = {"num_frames": 2, "height": 3, "width": 3, "audio_num_frames": 5, "fps": 25}
        time = 1000 * SIGMA
        streams = self._rows(self.video, self.audio)
        return joined(model(*streams, *texts, time, sigma=time, **sizes, use_cross_timestep=True, return_dict=False))

    def theirs(self, model):
        text = model.preprocess_text_embeds(self.text, unprocessed=True)
        inputs = [self.video, self.audio], (SIGMA, SIGMA), text, None, 25
        # In ComfyUI the sound attends to a video that has just attended to the sound, and in diffusers to the video
        # before that. With one block, leaving that update out makes up for it.
        video, _ = model(*inputs)
        _, audio = model(*inputs, transformer_options={"a2v_cross_attn": False})
        return joined(self._rows(video, audio))

    def _rows(self, video, audio):
        return video.flatten(2).transpose(1, 2), audio.transpose(1, 2).flatten(2)


class LTX23(LTX2):
    family = "LTX-2.3"


def exported(source, method, file):
    if method == "w6a8" and "w6a8_int8" not in comfyui.start().quant_ops.QUANT_ALGOS:
        pytest.skip("this ComfyUI has no W6A8")
    quantize_files(source, dqc.Recipe.of(method), file, layout="comfyui")
    return file


@pytest.mark.parametrize("method", ERRORS)
@pytest.mark.parametrize("family", [Flux, Wan, Krea2, H3, LTX2, LTX23])
def test_a_denoiser_computes_what_it_does_in_diffusers(family, method, tmp_path, caplog):
    case = family()
    folder = saved_for_export(model := case.build(), tmp_path / "model")
    file = exported(folder, method, tmp_path / "model.safetensors")
    comfyui.start()
    caplog.clear()
    theirs = comfyui.run_denoiser(comfyui.open_denoiser(file, case.sizes), case.theirs)
    assert not [message for message in caplog.messages if "missing" in message.lower() or "unexpected" in message]
    assert relative_error(theirs, case.ours(model, folder)) < ERRORS[method]
    if method == "fp8":  # Weight-only in both programs, so the two agree to FP32's rounding.
        assert relative_error(theirs, case.ours(dqc.load(file, config=folder), folder)) < 1e-4


def test_an_h3_that_is_not_pruned_runs_too(tmp_path):
    case = H3()
    folder = saved_for_export(case.build(), tmp_path / "model")
    file = exported(folder, {"method": "fp8", "fold_modulation": False}, tmp_path / "model.safetensors")
    theirs = comfyui.run_denoiser(comfyui.open_denoiser(file, case.sizes), case.theirs)
    assert relative_error(theirs, case.ours(dqc.load(file, config=folder), folder)) < 1e-4


# ComfyUI's class for each.
MODELS = {
    "T5EncoderModel": "t5.T5",
    "UMT5EncoderModel": "t5.T5",
    "Qwen3Model": "llama.Qwen3_4B",
    "Qwen3ForCausalLM": "llama.Qwen3_4B",
    "Qwen2_5_VLForConditionalGeneration": "llama.Qwen25_7BVLI",
    "Qwen3VLModel": "qwen3vl.Qwen3VL",
    "Qwen3VLForConditionalGeneration": "qwen3vl.Qwen3VL",
    "Mistral3ForConditionalGeneration": "llama.Mistral3Small24B",
    "Gemma3ForConditionalGeneration": "llama.Gemma3_12B",
}
UNUSED = ("lm_head.", "spiece_model", "tekken_model", "vision_tower.", "multi_modal_projector.")


def comfy_config(model):
    config = model.config.get_text_config()
    if "T5" in type(model).__name__:
        return T5 | {"model_type": config.model_type, "dense_act_fn": "gelu_pytorch_tanh", "is_gated_act": True}
    keys = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return {key: getattr(config, key) for key in (*keys, "num_key_value_heads")}


@pytest.mark.parametrize("method", ["fp8", "int8", "nvfp4", "w4a8"])
@pytest.mark.parametrize("class_name", TEXT_ENCODERS)
def test_a_text_encoder_computes_what_it_does_in_transformers(class_name, method, tmp_path):
    """In BF16, as published. ComfyUI computes in FP32, and dequantizes the weights as it casts them."""
    comfy, model = comfyui.start(), build_encoder(class_name).bfloat16()
    folder = saved_with_tokenizers(model, tmp_path)
    state = load_file(file := exported(folder, method, tmp_path / "encoder.safetensors"))
    if "Qwen3VL" in class_name:  # As its loader does once it has told the model.
        state = comfy.utils.state_dict_prefix_replace(
            state, {"model.language_model.": "model.", "model.visual.": "visual."}
        )
    module, name = MODELS[class_name].split(".")
    theirs = comfy.sd1_clip.SDClipModel(
        textmodel_json_config=comfy_config(model),
        dtype=torch.bfloat16,
        model_class=getattr(getattr(comfy.text_encoders, module), name),
        special_tokens={"pad": 0},
        model_options={"quantization_metadata": comfy.utils.detect_layer_quantization(state, "")},
    )
    owners = {key.rpartition(".")[0] for key in state if not key.startswith(UNUSED)}
    assert owners <= dict(theirs.transformer.named_modules()).keys()
    # Its vision towers have a fixed size, and so only their names are checked.
    theirs.load_sd({key: t for key, t in state.items() if key.startswith(("model.", "encoder.", "shared."))})
    for layer in theirs.modules():
        layer.comfy_force_cast_weights = True  # As `comfy.sd.CLIP` has its patcher do.
    tokens = torch.arange(1, 12)[None]
    output = theirs(tokens.tolist())[0]
    tolerance = 1e-2 if "Gemma" in class_name else 1e-4  # ComfyUI adds 1 to Gemma's norms in BF16.
    assert relative_error(output, encoded(dqc.load(file, config=folder, dtype="float32"), tokens)) < tolerance


def language(width, depth, **more):
    return {"hidden_size": width, "num_hidden_layers": depth, **more}


def vision_language(width, depth, **more):
    return {"text_config": language(width, depth, **more), "vision_config": {"out_hidden_size": width}}


@pytest.mark.parametrize(
    ("class_name", "config", "expected"),
    [
        ("UMT5EncoderModel", {"num_layers": 24, "d_ff": 10240}, "T5_XXL"),
        ("Qwen3Model", language(2560, 36), "QWEN3_4B"),
        (
            "Qwen2_5_VLForConditionalGeneration",
            vision_language(3584, 28, num_attention_heads=28, num_key_value_heads=4),
            "QWEN25_7B",
        ),
        ("Qwen3VLModel", vision_language(2560, 36), "QWEN3VL_4B"),
        ("Qwen3VLForConditionalGeneration", vision_language(4096, 36), "QWEN3VL_8B"),
        ("Qwen3VLForConditionalGeneration", vision_language(5120, 64), "QWEN3VL_32B"),
        ("Mistral3ForConditionalGeneration", {}, "MISTRAL3_24B"),
        ("Gemma3ForConditionalGeneration", {"text_config": language(3840, 48)}, "GEMMA_3_12B"),
    ],
)
def test_comfyui_tells_each_published_text_encoder_by_its_names(class_name, config, expected):
    model = build_on_meta(getattr(transformers, class_name), config)
    state = model.state_dict()
    named = {name: state[parts[0].name] for name, parts in comfy_tensors(model).items()}
    assert comfyui.start().sd.detect_te_model(named).name == expected
