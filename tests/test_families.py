import copy

import pytest
import torch
import transformers

import dqc
from dqc.layers import quant_layers
from dqc.models.classes import build_on_meta
from dqc.models.structure import repeated_blocks
from dqc.planning.convert import install
from dqc.planning.description import describe
from dqc.planning.selection import select
from tests.support import pipelines
from tests.support.families import FAMILIES
from tests.support.models import relative_error
from tests.support.tiers import slow_but

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


@pytest.mark.slow
@every_family
def test_quantize_save_load_compile_and_forward(family, tmp_path):
    model = family.build()
    dense = family.run(model)
    dqc.quantize(model, "int8")
    expected = family.run(model)
    assert 0 < relative_error(expected, dense) < 0.03
    dqc.save(model, tmp_path / "out")
    loaded = dqc.load(tmp_path / "out")
    assert torch.equal(family.run(loaded), expected)
    stats = dqc.compile_blocks(loaded, backend="eager", fullgraph=True)
    assert relative_error(family.run(loaded), expected) < 1e-3
    # A kind is a class with its sizes: SD3's last block has no text output, and Z-Image's refiners no modulation.
    assert 0 < stats.graphs <= len(set(map(repr, repeated_blocks(loaded).values())))


@pytest.mark.parametrize("name", slow_but(["FLUX.1", "Wan 2.2 TI2V", "SD 1.5"], FAMILIES))
def test_the_default_plan_at_real_size(name):
    family = FAMILIES[name]
    model, recipe = build_on_meta(family.model_class, family.real, torch.bfloat16), dqc.Recipe.of("fp8")
    assert model.num_parameters() / 1e9 == pytest.approx(family.billions, abs=0.06)
    selection = select(recipe, {"": recipe}, {"": model})
    for layer, decision in selection[""].items():
        if decision.spec:
            install(model, layer, decision.spec)
    plan = describe({"": model}, selection)
    assert plan.bytes / plan.source_bytes <= family.share
    assert not [row.name for row in plan if row.spec and "blocks" not in row.name and "embed" in row.name]


@every_family
def test_exactly_the_layers_that_see_no_tokens_are_weight_only(family):
    model, rows = family.build(), {}
    dqc.quantize(model, "fp8")
    linears = {name: layer for name, layer in quant_layers(model).items() if isinstance(layer, torch.nn.Linear)}
    for name, layer in linears.items():
        layer.register_forward_pre_hook(lambda _, inputs, name=name: rows.update({name: inputs[0][..., 0].numel()}))
    family.run(model)
    assert {name for name in rows if rows[name] == 1} == {name for name in rows if not linears[name].spec.activations}


@pytest.mark.slow
def test_both_of_wans_denoisers_are_quantized_and_compiled_and_its_fp32_parts_survive(tmp_path):
    pipe = pipelines.video()
    type(pipe)(
        **pipe.components | {"transformer_2": copy.deepcopy(pipe.transformer)}, boundary_ratio=0.8
    ).save_pretrained(tmp_path / "wan")
    dqc.save(dqc.load(tmp_path / "wan", "fp8", dtype="bfloat16"), tmp_path / "out")
    loaded = dqc.load(tmp_path / "out")
    sizes = {part.name: part.bytes / part.source_bytes for part in dqc.plan_of(loaded).components}
    assert sizes["transformer"] == sizes["transformer_2"] < sizes["vae"] == 1
    for denoiser in (loaded.transformer, loaded.transformer_2):
        assert denoiser.blocks[0].scale_shift_table.dtype == torch.float32
        assert denoiser.proj_out.weight.dtype == torch.bfloat16
    stats = dqc.compile_blocks(loaded, backend="eager")
    frames = loaded("a", height=16, width=16, num_frames=5, num_inference_steps=4, max_sequence_length=16)[0]
    assert torch.tensor(frames).isfinite().all()
    assert (stats.blocks, stats.graphs) == (4, 1)


@pytest.mark.slow
def test_real_t5_weights_with_their_fp32_layers_kept(tmp_path):
    name, options = "google/flan-t5-small", {"dtype": torch.float16}
    tokens = transformers.AutoTokenizer.from_pretrained(name)("A red fox asleep in the snow", return_tensors="pt")
    encoder = transformers.T5EncoderModel.from_pretrained(name, **options)
    dense = encoder(**tokens)[0]
    encoder.save_pretrained(tmp_path / "source")
    dqc.quantize(encoder, "int8")
    dqc.save(encoder, tmp_path / "out")
    for loaded in (dqc.load(tmp_path / "source", "int8", **options), dqc.load(tmp_path / "out")):
        assert torch.equal(loaded(**tokens)[0], encoder(**tokens)[0])
        assert loaded.encoder.block[3].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert len(quant_layers(encoder)) == 8 * 6
    assert 0 < relative_error(encoder(**tokens)[0], dense) < 0.1


TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SPECIAL = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
QWEN = TEXT | SPECIAL | {"num_key_value_heads": 2}
ENCODERS = {
    "CLIP": lambda: transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**TEXT, **SPECIAL)),
    "Qwen3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN, tie_word_embeddings=True)),
    "Qwen2.5-VL": lambda: transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(
            text_config=QWEN
            | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 2, 4]}},
            vision_config={
                "depth": 1,
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_heads": 2,
                "out_hidden_size": 32,
            },
        )
    ),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_text_encoders_agree_in_memory_while_loading_and_reloaded(name, tmp_path):
    encoder, tokens = ENCODERS[name]().eval(), torch.arange(3, 12)[None]
    dense = encoder(tokens)[0]
    encoder.save_pretrained(tmp_path / "source")
    dqc.quantize(encoder, "mxfp8")
    dqc.save(encoder, tmp_path / "out")
    assert 0 < relative_error(encoder(tokens)[0], dense) < 0.1
    for loaded in (dqc.load(tmp_path / "source", "mxfp8"), dqc.load(tmp_path / "out")):
        assert torch.equal(loaded(tokens)[0], encoder(tokens)[0])
