"""`int8` on each family of diffusers' autoencoders, at a small size, and in the tools."""

import copy
from dataclasses import replace

import diffusers
import pytest
import torch

import dqc
from dqc.generation.generator import Generator
from dqc.layers import quant_layers
from dqc.speedups import states_of
from dqc.tools.demo import TOY_FLUX
from dqc.tools.fit.cards import Card
from dqc.tools.fit.run import fit
from dqc.tools.report.wording import detail_tables
from dqc.tools.runs.layer_errors import LayerProbe
from tests.support.models import QUICK, relative_error, toy

PICTURE, VIDEO = (1, 3, 32, 32), (1, 3, 9, 32, 32)
FOUR = {"block_out_channels": (16,) * 4, "layers_per_block": 1}
TWO = {"block_out_channels": (32, 32), "down_block_types": ["DownEncoderBlock2D"] * 2}
UP = {"up_block_types": ["UpDecoderBlock2D"] * 2}
H3 = {"block_out_channels": [8] * 6, "layers_per_block": 1, "norm_num_groups": 1, "decoder_num_layers": 2}
H3 |= {"decoder_num_attention_heads": 1, "decoder_attention_head_dim": 32}
WAN = {"base_dim": 16, "num_res_blocks": 1}
# Class -> its config, and its input's shape.
FAMILIES = {
    "AutoencoderKLMiniMaxH3": (H3, (1, 3, 22, 32, 32)),
    "AutoencoderKLWan": (WAN | {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}, VIDEO),
    "AutoencoderKLQwenImage21": (WAN | {"decoder_base_dim": 16}, (1, 4, 1, 32, 32)),
    "AutoencoderKLHunyuanVideo": (FOUR | {"norm_num_groups": 4}, VIDEO),
    "AutoencoderKLHunyuanVideo15": ({"block_out_channels": (64,) * 5, "layers_per_block": 1}, VIDEO),
    "AutoencoderKLCogVideoX": (FOUR | {"norm_num_groups": 4}, VIDEO),
    "AutoencoderKLMagvit": (FOUR | {"norm_num_groups": 4}, VIDEO),
    "AutoencoderKLCosmos": ({"encoder_block_out_channels": (16,) * 4, "decode_block_out_channels": (16,) * 4}, VIDEO),
    "AutoencoderKLLTXVideo": ({"block_out_channels": (16,) * 4, "decoder_block_out_channels": (16,) * 4}, VIDEO),
    "AutoencoderKLFlux2": (TWO | UP, PICTURE),
    "AutoencoderKLTemporalDecoder": (TWO, PICTURE),
    "AutoencoderDC": ({"encoder_block_out_channels": (32,) * 6, "decoder_block_out_channels": (32,) * 6}, PICTURE),
    "AutoencoderTiny": ({}, PICTURE),
}


def encoded(model, pixels):
    result = model.encode(pixels, return_dict=False)[0]
    return result if isinstance(result, torch.Tensor) else result.mode()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if "H3" in name else pytest.mark.sweep) for name in FAMILIES]
)
def test_each_family_encodes_and_decodes(name):
    if not hasattr(diffusers, name):
        pytest.skip(f"This diffusers has no {name}")
    config, shape = FAMILIES[name]
    original, pixels = getattr(diffusers, name)(**config).eval(), torch.randn(shape)
    for parameter in original.parameters():  # Some gates start at zero, which would hide their blocks.
        if not parameter.any():
            parameter.fill_(0.1)
    model, latents = copy.deepcopy(original), encoded(original, pixels)
    plan = dqc.quantize(model, "int8")
    assert any(row.spec and row.spec.activations and row.name.startswith("decoder.") for row in plan)
    options = {"num_frames": 1} if "Temporal" in name else {}
    assert 0 < relative_error(*(vae.decode(latents, **options).sample for vae in (model, original))) < 0.08
    assert relative_error(encoded(model, pixels), latents) < 0.08


@pytest.mark.slow
def test_each_layer_of_a_video_decoder_is_scored_as_it_runs():
    original = diffusers.AutoencoderKLWan(**WAN, dim_mult=[1, 2], temperal_downsample=[True]).eval()
    model = copy.deepcopy(original)
    dqc.quantize(model, "int8")
    probe = LayerProbe(model)
    with probe.listening():
        model.decode(torch.randn(1, 16, 2, 2, 10))
    reference = type("Reference", (), {"weight_reader": lambda self, component: original.get_parameter})()
    errors = {row.name: row.relative_l2 for row in probe.errors(reference)}
    assert errors.keys() == {name for name in quant_layers(model) if name.startswith("decoder.")}
    assert all(0 < error < 0.02 for error in errors.values())


@pytest.mark.slow
def test_a_report_splits_each_runs_time(tmp_path, without_lpips):
    recipe = {"method": "none", "components": {"vae": "int8"}}
    report = dqc.compare(TOY_FLUX, [recipe], out=tmp_path / "report", prompts=["a red circle"], seeds=1, **QUICK)
    for run in (report.reference.eager, report.candidates[0].eager):
        assert list(run.stage_seconds) == ["text encoders", "denoiser", "decoder"]
        assert 0 < sum(run.stage_seconds.values()) < run.seconds
    table = next(table for table in detail_tables(report) if table.title == "Where the time goes")
    assert table.header == ["Run", "Text encoders", "Denoiser", "Decoder"]


@pytest.mark.sweep
def test_fit_quantizes_a_large_vae_only_to_make_room_and_counts_it_as_the_plan_does(tmp_path):
    pipe = dqc.load(TOY_FLUX)
    pipe.vae = type(pipe.vae).from_config(
        pipe.vae.config, block_out_channels=[256] * len(pipe.vae.config.block_out_channels)
    )
    pipe.save_pretrained(tmp_path)
    sizes = {"height": 16, "width": 16}
    roomy = fit(tmp_path, Card.of("1GB", "h100"), sizes)
    assert not any("vae" in option.recipe.get("components", {}) for option in roomy.options)
    tight = fit(tmp_path, Card.of(str(roomy.options[0].components["vae"]), "h100"), sizes).options[0]
    assert (tight.fits, tight.recipe["components"]["vae"]) == (True, {"method": "int8"})
    plan = dqc.plan_of(dqc.load(tmp_path, tight.recipe, dtype="bfloat16"))
    assert tight.components["vae"] == next(part.bytes for part in plan.components if part.name == "vae")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "min_psnr", "decoder_seconds", "chosen"),
    [
        (None, 20, 3, "int8"),
        pytest.param(None, 75, 3, "fused convolutions", marks=pytest.mark.sweep),
        pytest.param("none", 20, 3, "fused convolutions", marks=pytest.mark.sweep),
        pytest.param(None, 20, 0.01, None, marks=pytest.mark.sweep),
        pytest.param({"method": "none", "components": {"vae": "none"}}, 20, 3, None, marks=pytest.mark.sweep),
    ],
)
def test_tuning_for_speed_takes_the_decoder_where_it_pays(recipe, min_psnr, decoder_seconds, chosen, monkeypatch):
    """The pictures are real, and the clock is a model of a device."""
    generate = Generator.generate

    def timed(self, *arguments, **keys):
        vae = self.pipe.vae
        decoder = decoder_seconds / (3 if quant_layers(vae) else 1.5 if states_of(vae) else 1)
        return replace(generate(self, *arguments, **keys), seconds=1 + decoder, stage_seconds={"decoder": decoder})

    monkeypatch.setattr(Generator, "generate", timed)
    monkeypatch.setattr("dqc.tools.tune.speed_options.native_methods", lambda device: [])
    pipe, keys = toy(dtype="float32"), {"attention": "none", "step_cache": "none", "prompts": ["a", "b"], "seeds": 2}
    tuning = dqc.tune(pipe, recipe, goal="speed", min_psnr=min_psnr, **keys, **QUICK)
    assert tuning.passed
    assert [setting.label for setting in tuning.recipe.components.values()] == ([chosen] if chosen else [])
    assert [stage.cause for stage in tuning.speed.stages] == (["decoder"] if chosen else [])
    assert tuning.speed.speedup == {"int8": 2, "fused convolutions": 4 / 3, None: 1}[chosen]
    assert not states_of(pipe.vae)
