"""Single files that hold a whole pipeline."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers

import dqc
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command
from tests.support.families import FAMILIES
from tests.support.models import paint, relative_error, toy
from tests.support.single_files import PREFIX, assert_holds, maker_state, prefixed, renamed, scaled_fp8, write

FLAG, EXACT = torch.zeros(0), {"rtol": 0, "atol": 0}
OPEN_CLIP = {
    r"^text_model\.(embeddings\.)?": "",
    r"^position_embedding\.weight": "positional_embedding",
    r"^encoder\.layers": "transformer.resblocks",
    r"self_attn\.q_proj\.": "attn.in_proj_",
    r"self_attn\.": "attn.",
    r"final_layer_norm": "ln_final",
    r"layer_norm(\d)": r"ln_\1",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
}


def ldm_vae(vae):
    last = len(vae.config.block_out_channels) - 1
    names = {
        r"down_blocks\.(\d)\.resnets": r"down.\1.block",
        r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        r"up_blocks\.(\d)\.resnets": lambda match: f"up.{last - int(match[1])}.block",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda match: f"up.{last - int(match[1])}.upsample",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0\.(group_|to_)": "mid.attn_1.",
        r"attn_1\.out\.0": "attn_1.proj_out",
        r"conv_shortcut": "nin_shortcut",
        r"conv_norm_out": "norm_out",
    }
    return renamed({name: t[:, :, None, None] if t.ndim == 2 else t for name, t in vae.state_dict().items()}, names)


def open_clip(encoder):
    state = dict(encoder.state_dict())
    for name in [name for name in state if "q_proj" in name]:
        state[name] = torch.cat([state.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
    extras = {"text_projection": state.pop("text_projection.weight").T, "logit_scale": torch.ones(())}
    return renamed(state, OPEN_CLIP) | extras


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    """A folder of configs alone, and the state of a single file."""
    folder, tokenizer = tmp_path_factory.mktemp("sdxl"), toy().tokenizer

    def clip(kind, width):
        sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 16, "num_attention_heads": 2}
        return kind(transformers.CLIPTextConfig(vocab_size=149, num_hidden_layers=1, **sizes))

    pipe = diffusers.StableDiffusionXLPipeline(
        diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2),
        clip(transformers.CLIPTextModel, 24),
        clip(transformers.CLIPTextModelWithProjection, 8),
        tokenizer,
        tokenizer,
        FAMILIES["SDXL"].build(),
        diffusers.EulerDiscreteScheduler(),
    )
    pipe.save_pretrained(folder)
    for weights in folder.glob("*/*.safetensors"):
        weights.unlink()
    first = renamed(pipe.text_encoder.state_dict(), {r"^(text_model\.)?": "text_model."})
    return folder, (
        prefixed(PREFIX, maker_state(pipe.unet))
        | prefixed("first_stage_model.", ldm_vae(pipe.vae))
        | prefixed("conditioner.embedders.0.transformer.", first)
        | prefixed("conditioner.embedders.1.model.", open_clip(pipe.text_encoder_2))
        | {"alphas_cumprod": torch.ones(9), "model_ema.decay": torch.ones(())}
    )


def test_sdxl_opens_as_in_diffusers(sdxl, tmp_path):
    file = write(tmp_path / "xl.safetensors", sdxl[1] | {"embedding_manager.x": torch.ones(2)})
    opened = dqc.load(file, config=sdxl[0])
    expected = diffusers.StableDiffusionXLPipeline.from_single_file(file, config=str(sdxl[0]), local_files_only=True)
    for name in ("unet", "vae", "text_encoder", "text_encoder_2"):
        assert_holds(getattr(opened, name), getattr(expected, name).state_dict(), **EXACT)
    assert opened.scheduler.config.prediction_type == "epsilon"


def test_v_prediction_flags_reach_the_scheduler_and_the_checkpoint(sdxl, tmp_path):
    file = write(tmp_path / "xl.safetensors", sdxl[1] | {"v_pred": FLAG, "ztsnr": FLAG})
    assert dqc_command("quantize", file, "--config", sdxl[0], "-m", "int8", "-o", tmp_path / "out").exit_code == 0
    for pipe in (dqc.load(file, config=sdxl[0]), dqc.load(tmp_path / "out")):
        assert pipe.scheduler.config.prediction_type == "v_prediction"
        assert pipe.scheduler.config.rescale_betas_zero_snr


def test_a_flag_that_cannot_be_honoured_is_refused(sdxl, tmp_path):
    config = shutil.copytree(sdxl[0], tmp_path / "config")
    for flag in ("edm_mean", "edm_vpred.sigma_max"):
        with pytest.raises(dqc.DqcError, match=f"the flag {flag}"):
            dqc.load(write(tmp_path / "xl.safetensors", sdxl[1] | {flag: torch.ones(())}), config=config)
    lone = write(tmp_path / "unet.safetensors", {n: t for n, t in sdxl[1].items() if PREFIX in n} | {"v_pred": FLAG})
    with pytest.raises(dqc.DqcError, match="the flag v_pred"):
        dqc.load(lone, config=config)
    (config / "scheduler" / "scheduler_config.json").write_text(json.dumps({"prediction_type": "v_prediction"}))
    assert isinstance(dqc.load(lone, config=config), diffusers.UNet2DConditionModel)


def test_each_part_is_judged_by_its_own_tensors(tmp_path):
    pipe = toy(dtype="float32")
    plain = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in maker_state(pipe.transformer).items()}
    t5, meant = scaled_fp8(pipe.text_encoder_2.state_dict(), "block.*(Dense|Attention.[qkvo].weight)")
    state = (
        prefixed(PREFIX, plain)
        | prefixed("text_encoders.t5xxl.transformer.", t5 | {"scaled_fp8": FLAG})
        | {"text_encoders.t5xxl.logit_scale": torch.ones(())}
        | prefixed("vae.", {name: (2 * tensor).half() for name, tensor in ldm_vae(pipe.vae).items()})
    )
    opened = dqc.load(write(tmp_path / "all.safetensors", state), "int8", config=TOY_FLUX, dtype="float32")
    assert_holds(opened.text_encoder_2, meant, **EXACT)
    assert_holds(opened.vae, {name: (2 * tensor).half() for name, tensor in pipe.vae.state_dict().items()}, **EXACT)
    assert_holds(opened.text_encoder, pipe.text_encoder.state_dict(), **EXACT)  # From the config's folder.
    methods = {(row.component, row.method) for row in dqc.plan_of(opened) if row.spec}
    assert methods == {("transformer", "int8"), ("text_encoder_2", "fp8")}
    opened.vae = pipe.vae
    assert relative_error(paint(opened), paint(pipe)) < 0.1


def test_no_other_model_stands_in_for_a_part_that_cannot_be_read(tmp_path):
    pipe = toy()
    state = prefixed(PREFIX, maker_state(pipe.transformer)) | prefixed("vae.", ldm_vae(pipe.vae))
    file = write(tmp_path / "all.safetensors", state | {"text_encoders.other.transformer.x.weight": torch.ones(2, 2)})
    with pytest.raises(dqc.DqcError, match=r"vae\.\*, text_encoders\.other\.transformer\.\*.*--subfolder transformer"):
        dqc.load(file, config=TOY_FLUX)
    assert isinstance(dqc.load(file, config=TOY_FLUX, subfolder="transformer"), diffusers.FluxTransformer2DModel)
