"""Which component a LoRA goes to, and what the user is told."""

import hashlib

import diffusers
import pytest
import torch

import dqc
from dqc.checkpoint.lora import describe_loras, parse_loras
from dqc.checkpoint.single_file import open_source
from dqc.tools.demo import TOY_FLUX
from tests.support.families import FAMILIES, wan_as_its_maker_names_it
from tests.support.loras import assert_changes, factors, merged_by, pipeline_folder, save

KEY, WEIGHT = "diffusion_model.blocks.0.self_attn.q", "blocks.0.attn1.to_q.weight"
CLIP = "encoder.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    denoisers = {name: FAMILIES["Wan 2.1"].build() for name in ("transformer", "transformer_2")}
    return pipeline_folder(tmp_path_factory.mktemp("wan"), diffusers.WanPipeline, **denoisers)


def test_a_pipeline_a_lone_denoiser_and_a_single_file_get_the_same_weights(wan, file, tmp_path):
    save(file, factors(KEY, 32, 32, alpha=1.0)[0] | {f"{KEY}.diff_b": torch.randn(32)})
    single = save(tmp_path / "wan.safetensors", wan_as_its_maker_names_it(FAMILIES["Wan 2.1"].build()))
    expected = dqc.load(wan, "int8", lora=f"{file}@transformer").transformer.state_dict()
    for model, options in ((wan, {"subfolder": "transformer_2"}), (single, {"config": wan})):
        torch.testing.assert_close(dqc.load(model, "int8", lora=file, **options).state_dict(), expected, rtol=0, atol=0)


def test_a_file_that_fits_two_denoisers_must_be_aimed(wan, file):
    with pytest.raises(dqc.DqcError, match=r"fits both .* lora\.safetensors@transformer_2"):
        merged_by(save(file, factors(KEY, 32, 32)[0]), wan)


def test_a_file_is_aimed_by_the_user_or_by_its_own_prefixes(wan, file, caplog):
    tensors, change = factors(KEY, 32, 32)
    save(file, tensors)
    for aimed in (f"{file}:2@transformer_2", f"{file}@transformer_2:2", {f"{file}@transformer_2": 2}):
        assert_changes(aimed, wan, {f"transformer_2.{WEIGHT}": 2 * change})
    both = {f"transformer.{WEIGHT}": change, f"transformer_2.{WEIGHT}": change}
    assert_changes([f"{file}@transformer", f"{file}@transformer_2"], wan, both)
    tensors = {}
    for name in both:
        own, both[name] = factors(name.removesuffix(".weight"), 32, 32)
        tensors |= own
    assert_changes(save(file, tensors), wan, both)
    assert not caplog.messages
    assert_changes(f"{file}@transformer_2", wan, {WEIGHT: both[f"transformer_2.{WEIGHT}"]}, subfolder="transformer_2")


def test_a_part_for_a_model_that_is_not_being_loaded_is_left_out_only_by_aiming(file, caplog):
    (tensors, change), (text, text_change) = factors("lora_unet_txt_in", 128, 64), factors(f"lora_te1_{CLIP}", 64, 64)
    save(file, tensors | text | {"bundle_emb.style.string_to_param.*": torch.randn(2, 64)})
    with pytest.raises(
        dqc.DqcError, match=r"bundle_emb\.style.*lora_te1_.*aim the file: lora\.safetensors@transformer"
    ):
        merged_by(file, TOY_FLUX / "transformer")
    with pytest.raises(dqc.DqcError, match=r"bundle_emb\.style.*@text_encoder and lora\.safetensors@transformer"):
        merged_by(file, TOY_FLUX)
    assert_changes(f"{file}@transformer", TOY_FLUX / "transformer", {"context_embedder.weight": change})
    assert_changes(f"{file}@text_encoder", TOY_FLUX / "text_encoder", {f"{CLIP}.weight": text_change})
    expected = {"transformer.context_embedder.weight": change, f"text_encoder.{CLIP}.weight": text_change / 2}
    assert_changes([f"{save(file, tensors | text)}@transformer", f"{file}:0.5@text_encoder"], TOY_FLUX, expected)
    assert not caplog.messages


def test_an_aim_that_misses_is_refused(wan, file):
    save(file, factors("transformer_2.blocks.0.attn1.to_q", 32, 32)[0])
    cases = [
        (f"{file}@transformer2", None, "Did you mean 'transformer_2'"),
        (f"{file}@transformer_2", "transformer", "not among the models"),
        (file, "transformer", "would change nothing"),
        (f"{file}@", None, "one component"),
        ({f"{file}:2": 2}, None, "no usable scale"),
        (f"{file}:alpha=nan", None, "no usable alpha"),
    ]
    for lora, subfolder, message in cases:
        with pytest.raises(dqc.DqcError, match=message):
            merged_by(lora, wan, subfolder=subfolder)


def test_a_path_may_hold_the_separators(tmp_path):
    (folder := tmp_path / "me@work:2").mkdir()
    (path := folder / "v1:0.5@x.safetensors").touch()
    assert [(lora.path, lora.scale, lora.component) for lora in parse_loras([path, f"{path}:3@unet"])] == [
        (path, 1, None),
        (path, 3, "unet"),
    ]


def test_the_record_names_the_file_and_not_its_place(wan, file):
    save(file, factors(KEY, 32, 32)[0])
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    assert describe_loras(f"{file}:0.5@transformer_2", open_source(wan)) == [
        {"file": "lora.safetensors", "sha256": digest, "scale": 0.5, "components": ["transformer_2"]}
    ]


@pytest.mark.parametrize(
    "image_layers",
    [
        ("diffusion_model.blocks.0.cross_attn.k_img", "diffusion_model.img_emb.proj.1"),
        ("lora_unet_blocks_1_cross_attn_v_img",),
        ("transformer.blocks.0.attn2.add_k_proj", "transformer.condition_embedder.image_embedder.ff.net.2"),
    ],
)
def test_wan_22_takes_a_lora_without_the_image_branch_that_it_lacks(image_layers, file, tmp_path, caplog):
    def saved(name, **settings):
        config = FAMILIES["Wan 2.1"].build().config
        diffusers.WanTransformer3DModel.from_config(config, **settings).save_pretrained(tmp_path / name)
        return tmp_path / name

    tensors, change = factors(KEY, 32, 32)
    branch = {key: factor for layer in image_layers for key, factor in factors(layer, 32, 32)[0].items()}
    for_images = saved("i2v", in_channels=36)
    assert_changes(save(file, tensors | branch), for_images, {WEIGHT: change})
    assert "image branch" in caplog.text
    with pytest.raises(dqc.DqcError, match="no such layer"):
        merged_by(file, saved("t2v"))
    with_branch = dqc.load(saved("2.1", in_channels=36, image_dim=32, added_kv_proj_dim=32))
    merged = dqc.load(tmp_path / "2.1", lora=file).state_dict()
    changed = [name for name, weight in with_branch.state_dict().items() if not torch.equal(weight, merged[name])]
    assert len(changed) == 1 + len(image_layers)
    for unfit in (branch, tensors | branch | factors("diffusion_model.blocks.9.self_attn.q", 32, 32)[0]):
        with pytest.raises(dqc.DqcError, match="no such layer"):
            merged_by(save(file, unfit), for_images)
