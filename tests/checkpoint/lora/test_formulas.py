"""What each kind of adapter means: against the formula worked by hand, and against peft's own merge."""

import peft
import pytest
import torch
from torch import einsum, randn

import dqc
from tests.support.families import FAMILIES
from tests.support.loras import assert_changes, factors, merged_by, save

CONV, CONV_KEY = "down_blocks.0.resnets.0.conv1.weight", "lora_unet_input_blocks_1_0_in_layers_2"
QKV, QKV_KEY = (
    [f"transformer_blocks.0.attn.to_{x}.weight" for x in "qkv"],
    "diffusion_model.double_blocks.0.img_attn.qkv",
)


def tucker(core, up, down):
    return einsum("abhw,ao,bi->oihw", core, up, down)


# A 32 → 32, 3×3 convolution: the shapes of its tensors, and their change at alpha 2.
CONVOLUTIONS = {
    "LoCon": (
        {"lora_up.weight": (32, 4, 1, 1), "lora_down.weight": (4, 32, 3, 3)},
        lambda up, down: einsum("or,rihw->oihw", up[..., 0, 0], down) / 2,
    ),
    "LoCon, Tucker": (
        {"lora_up.weight": (32, 4, 1, 1), "lora_mid.weight": (4, 4, 3, 3), "lora_down.weight": (4, 32, 1, 1)},
        lambda up, mid, down: tucker(mid, up[..., 0, 0].T, down[..., 0, 0]) / 2,
    ),
    "LoHa": (
        {"hada_w1_a": (32, 4), "hada_w1_b": (4, 288), "hada_w2_a": (32, 4), "hada_w2_b": (4, 288)},
        lambda a, b, c, d: (a @ b) * (c @ d) / 2,
    ),
    "LoHa, Tucker": (
        {
            f"hada_{name}": (4, 4, 3, 3) if "t" in name else (4, 32)
            for name in ("t1", "w1_a", "w1_b", "t2", "w2_a", "w2_b")
        },
        lambda *six: tucker(*six[:3]) * tucker(*six[3:]) / 2,
    ),
    "LoKr, whole: no rank, so no alpha": (
        {"lokr_w1": (4, 2), "lokr_w2": (8, 16, 3, 3)},
        lambda one, two: torch.kron(one[..., None, None], two),
    ),
    "LoKr, both factored": (
        {"lokr_w1_a": (4, 4), "lokr_w1_b": (4, 2), "lokr_w2_a": (8, 4), "lokr_w2_b": (4, 144)},
        lambda a, b, c, d: torch.kron((a @ b)[..., None, None], (c @ d).view(8, 16, 3, 3)) / 2,
    ),
    "LoKr, Tucker": (
        {"lokr_w1": (4, 2), "lokr_t2": (4, 4, 3, 3), "lokr_w2_a": (4, 8), "lokr_w2_b": (4, 16)},
        lambda one, *two: torch.kron(one[..., None, None], tucker(*two).contiguous()) / 2,
    ),
    "difference": ({"diff": (32, 32, 3, 3)}, lambda difference: difference),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_a_convolution_changes_by_the_formula(kind, folder_of, file):
    shapes, formula = CONVOLUTIONS[kind]
    tensors = {f"{CONV_KEY}.{suffix}": randn(shape) / 2 for suffix, shape in shapes.items()}
    save(file, tensors | {f"{CONV_KEY}.alpha": torch.tensor(2)})
    assert_changes({file: -0.5}, folder_of("SDXL"), {CONV: -0.5 * formula(*tensors.values()).reshape(32, 32, 3, 3)})


def test_a_kronecker_product_is_split_among_fused_layers(folder_of, file):
    one, two = randn(4, 4), randn(24, 8)  # Its blocks straddle Q, K and V.
    save(file, {f"{QKV_KEY}.lokr_w1": one, f"{QKV_KEY}.lokr_w2": two})
    assert_changes(file, folder_of("FLUX.2"), dict(zip(QKV, torch.kron(one, two).chunk(3), strict=True)))


@pytest.mark.parametrize(("family", "key", "names"), [("FLUX.1", QKV_KEY, QKV), ("SDXL", CONV_KEY, [CONV])])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_dora_sets_the_norms_of_outputs_or_of_inputs(family, key, names, axis, folder_of, file):
    weight = torch.cat([FAMILIES[family].build().state_dict()[name] for name in names])
    tensors, change = factors(key, len(weight), weight[0].numel(), alpha=0.1)
    direction = weight + change.view_as(weight)
    norms = torch.linalg.vector_norm(direction, dim=[d for d in range(weight.ndim) if d != axis], keepdim=True)
    magnitudes = torch.rand_like(norms) + 0.5
    expected = 0.7 * (direction / norms * magnitudes - weight)
    save(file, tensors | {f"{key}.dora_scale": magnitudes})
    assert_changes(f"{file}:0.7", folder_of(family), dict(zip(names, expected.chunk(len(names)), strict=True)))


def test_loras_apply_in_the_order_given(folder_of, tmp_path):
    name = "blocks.0.attn1.to_q"
    (plain, first), (dora, second) = factors(name, 32, 32), factors(name, 32, 32)
    files = [save(tmp_path / "a.safetensors", plain)]
    files.append(save(tmp_path / "b.safetensors", dora | {f"{name}.magnitude": torch.full((32,), 3.0)}))
    before, after = merged_by(files, folder_of("Wan 2.1"))[f"{name}.weight"]
    torch.testing.assert_close(after, 3 * torch.nn.functional.normalize(before + first + second))


def test_biases_norms_and_bare_parameters_change(folder_of, file):
    spelled = {
        "blocks.0.self_attn.q.diff_b": ("blocks.0.attn1.to_q.bias", (32,)),
        "blocks.0.self_attn.norm_k.diff": ("blocks.0.attn1.norm_k.weight", (32,)),
        "blocks.0.norm3.w_norm": ("blocks.0.norm2.weight", (32,)),
        "blocks.0.norm3.b_norm": ("blocks.0.norm2.bias", (32,)),
        "blocks.0.modulation.diff": ("blocks.0.scale_shift_table", (1, 6, 32)),
        "blocks.1.diff_m": ("blocks.1.scale_shift_table", (1, 6, 32)),
        "patch_embedding.diff": ("patch_embedding.weight", (32, 16, 1, 2, 2)),
        "time_projection.1.diff_b": ("condition_embedder.time_proj.bias", (192,)),
        "head.head.diff": ("proj_out.weight", (64, 32)),
    }
    expected = {name: randn(shape) for name, shape in spelled.values()}
    save(file, {f"diffusion_model.{key}": expected[name] * 2 for key, (name, _) in spelled.items()})
    assert_changes({file: 0.5}, folder_of("Wan 2.1"), expected)


def test_a_norm_that_was_trained_whole_takes_the_models_place(folder_of, file):
    tensors, _ = factors("double_blocks.0.img_attn.proj", 32, 32)
    save(file, tensors | {"single_blocks.1.norm.key_norm.scale": (new := randn(16))})
    before, after = merged_by({file: 0.25}, folder_of("FLUX.1"))["single_transformer_blocks.1.attn.norm_k.weight"]
    torch.testing.assert_close(after, 0.75 * before + 0.25 * new)


def test_a_lora_for_plain_flux_leaves_a_wider_inputs_other_channels_alone(folder_of, file):
    tensors, change = factors("transformer.x_embedder", 32, 8)
    assert_changes(save(file, tensors), folder_of("FLUX.1"), {"x_embedder.weight": torch.cat([change, 0 * change], 1)})


TARGETS = {"target_modules": ["to_q", "to_out.0", "conv1", "conv_shortcut"], "r": 4}
PATTERNS = {"rank_pattern": {"to_q": 2}, "alpha_pattern": {r"attn2\.to_q": 7, "^conv1": 100}}
PEFT = {
    "patterns": lambda: peft.LoraConfig(lora_alpha=3, **TARGETS, **PATTERNS),
    "rsLoRA": lambda: peft.LoraConfig(lora_alpha=3, use_rslora=True, **TARGETS),
    "DoRA": lambda: peft.LoraConfig(lora_alpha=3, use_dora=True, **TARGETS),
    "a bias on B": lambda: peft.LoraConfig(lora_alpha=3, r=4, lora_bias=True, target_modules=["to_out.0"]),
    "trained biases": lambda: peft.LoraConfig(lora_alpha=3, bias="all", modules_to_save=["conv_out"], **TARGETS),
    "LoHa": lambda: peft.LoHaConfig(alpha=3, use_effective_conv2d=True, **TARGETS, **PATTERNS),
    "LoKr": lambda: peft.LoKrConfig(alpha=3, use_effective_conv2d=True, **TARGETS, **PATTERNS),
}


def train_and_merge(model, config, folder):
    """peft's files for an adapter of random values, and the weights that peft's own merge gives."""
    adapted = peft.get_peft_model(model, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.normal_(std=0.3)
    adapted.save_pretrained(folder)
    return folder / "adapter_model.safetensors", adapted.merge_and_unload().state_dict()


@pytest.mark.parametrize("kind", PEFT)
def test_an_adapter_that_peft_saved_merges_as_peft_merges_it(kind, folder_of, tmp_path):
    file, expected = train_and_merge(FAMILIES["SDXL"].build(), PEFT[kind](), tmp_path)
    torch.testing.assert_close(dqc.load(folder_of("SDXL"), lora=file).state_dict(), expected)


def test_an_embeddings_lora_reaches_the_tensor_that_it_is_tied_to(tmp_path):
    import transformers

    model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=50, d_model=16, d_ff=16, num_layers=1))
    model.save_pretrained(tmp_path / "t5")
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["embed_tokens", "q"])
    file, expected = train_and_merge(model, config, tmp_path / "adapter")
    torch.testing.assert_close(dqc.load(tmp_path / "t5", lora=file).state_dict(), expected)


def test_alpha_is_read_from_a_lone_models_metadata(folder_of, file):
    model = FAMILIES["Wan 2.1"].build()
    model.add_adapter(peft.LoraConfig(r=4, lora_alpha=1, target_modules=["to_k"], init_lora_weights=False))
    model.save_lora_adapter(file.parent, weight_name=file.name)
    layers = {name: layer for name, layer in model.named_modules() if name.endswith("to_k")}
    expected = {f"{name}.weight": layer.get_delta_weight("default") for name, layer in layers.items()}
    assert_changes(file, folder_of("Wan 2.1"), expected)
