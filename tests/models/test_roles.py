"""Every denoiser class in the installed diffusers, so that a new release shows which layers are misjudged."""

import inspect
import re
from fnmatch import fnmatch

import diffusers
import pytest
import torch
from torch import nn

import dqc
from dqc.models.inventory import other_tensors, weight_bytes, weighted_layers
from dqc.models.roles import Role, role_of
from dqc.models.structure import repeated_blocks
from dqc.planning.selection import select
from tests.support.dataflow import TIME, inputs_of_linears

MODELS = {name: getattr(diffusers.models, name) for name in dir(diffusers.models) if name[0].isupper()}
DENOISERS = {
    name: kind
    for name, kind in MODELS.items()
    if issubclass(kind, diffusers.ModelMixin) and kind.__module__.split(".")[2] in ("transformers", "unets")
}
DEPTH = re.compile(r"(num|n)_\w*(layers|blocks)|depth")
# Class -> the layers on which the two judgements may differ.
EXCEPTIONS = {
    # Timestep embedders inside a block, which the models' hints leave unquantized.
    "DiTTransformer2DModel": "*.norm1.emb.*",
    "HunyuanVideoTransformer3DModel": "context_embedder.time_text_embed.*",
    "HunyuanVideo15Transformer3DModel": "context_embedder.time_text_embed.*",
    # Its AdaLN is conditioned for each token.
    "RFD4ProteinaTransformer": "*.adaln.*",
}
# For the classes whose defaults build nothing.
CONFIGS = {
    "DreamLiteTransformer2DModel": {"in_channels": 32},
    "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [32, 32], "llama_layers": [0, 1]},
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2},
    "LatteTransformer3DModel": {
        "in_channels": 4,
        "patch_size": 2,
        "caption_channels": 8,
        "norm_type": "ada_norm_single",
    },
    "LuminaNextDiT2DModel": {"num_kv_heads": 8},
    "OmniGenTransformer2DModel": {
        "rope_scaling": {"short_factor": [1] * 48, "long_factor": [1] * 48},
    },
    "Transformer2DModel": {"in_channels": 32, "norm_type": "ada_norm", "num_embeds_ada_norm": 10},
    "TransformerTemporalModel": {"in_channels": 32},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
}


def on_meta(name):
    """Two blocks of each kind are as good as sixty."""
    kind = DENOISERS[name]
    defaults = {key: value.default for key, value in inspect.signature(kind.__init__).parameters.items()}
    depths = {key: 2 for key, value in defaults.items() if DEPTH.fullmatch(key) and type(value) is int and value > 2}
    with torch.device("meta"):
        return kind(**depths | CONFIGS.get(name, {}))


@pytest.mark.parametrize("name", DENOISERS)
def test_modulation_is_what_sees_only_the_timestep_and_every_weight_has_a_row(name):
    model = on_meta(name)
    layers = dict(weighted_layers(model))
    names = {layer: own for own, layer in layers.items()}
    misjudged = {
        names[layer]: kinds
        for block in repeated_blocks(model).values()
        for layer, kinds in inputs_of_linears(block).items()
        if (kinds == {TIME}) != (role_of(model, names[layer], layer) is Role.MODULATION)
    }
    assert not {own: kinds for own, kinds in misjudged.items() if not fnmatch(own, EXCEPTIONS.get(name, ""))}
    listed = sum(layer.weight.nbytes for layer in layers.values()) + sum(
        t.nbytes for t in other_tensors(model).values()
    )
    assert listed > 0.97 * weight_bytes(model)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("PRXTransformer2DModel", "blocks.0.modulation.lin"),
        ("MiniMaxH3Transformer3DModel", "transformer_blocks.0.adaln_proj.linear"),
        ("Kandinsky5Transformer3DModel", "visual_transformer_blocks.0.visual_modulation.out_layer"),
    ],
)
def test_modulation_under_any_name_is_weight_only(name, layer):
    if name not in DENOISERS:
        pytest.skip(f"This diffusers has no {name}.")
    model, recipe = on_meta(name), dqc.Recipe(method="fp8", include=layer)
    assert select(recipe, {"": recipe}, {"": model})[""][layer].spec.label == "fp8 weight-only"
    block = model.get_submodule(".".join(layer.split(".")[:2]))
    assert inputs_of_linears(block)[model.get_submodule(layer)] == {TIME}


def test_a_silu_before_a_widening_layer_is_modulation_and_a_gate_beside_listed_experts_a_router():
    mixture = {"experts": nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), "pick": nn.Linear(8, 3)}
    parts = {"a": nn.Sequential(nn.SiLU(), nn.Linear(8, 48)), "b": nn.Sequential(nn.Linear(8, 48), nn.SiLU())}
    plan = dqc.quantize(nn.ModuleDict(parts | mixture), "int8")
    assert {row.name: row.role for row in plan if row.role != "linear"} == {"a.1": "modulation", "pick": "router"}
