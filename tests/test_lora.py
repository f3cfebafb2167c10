import pytest
import torch
from safetensors.torch import load_file, save_file

import dqc
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command
from tests.support.loras import write_lora
from tests.support.models import compile_single_blocks, paint, relative_error, toy


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    return [
        write_lora(folder, 1, strength=0.1),
        write_lora(folder, 2, strength=0.1, rank=2),
        write_lora(folder, 3, strength=2e-4),
    ]


def test_adapters_load_mix_scale_and_unload(loras):
    dense, pipe = toy(dtype="float32"), toy("int8", dtype="float32")
    plain = paint(dense), paint(pipe)
    for own in (dense, pipe):
        own.load_lora_weights(loras[0], adapter_name="a")
        own.load_lora_weights(loras[1], adapter_name="b")
    for names, weights in ((["a"], [1.0]), (["b"], [2.0]), (["a", "b"], [0.7, -1.0])):
        for own in (dense, pipe):
            own.set_adapters(names, weights)
        assert relative_error(paint(pipe) - plain[1], paint(dense) - plain[0]) < 0.15
    assert torch.equal(paint(pipe, joint_attention_kwargs={"scale": 0.0}), plain[1])
    pipe.unload_lora_weights()
    assert torch.equal(paint(pipe), plain[1])


@pytest.mark.parametrize("method", ["int8", "fp8", "mxfp4"])
def test_a_lora_below_one_quantization_step_still_makes_its_change(loras, method):
    def layer(pipe):
        return pipe.transformer.single_transformer_blocks[0].proj_mlp

    x, dense, adapted = torch.randn(256, 128), toy(dtype="float32"), toy(method, dtype="float32")
    before = {"dense": layer(dense)(x), "adapted": layer(adapted)(x), "weight": layer(adapted).dequantize()}
    for pipe in (dense, adapted):
        pipe.load_lora_weights(loras[2])
    change = layer(dense).get_delta_weight("default_0")
    assert change.abs().max() < 0.5 * before["weight"].abs().amax(1).min() / 127
    assert relative_error(layer(adapted)(x) - before["adapted"], layer(dense)(x) - before["dense"]) < 0.01
    if method == "int8":  # Merged, it moves few codes, but on average by just as much.
        moved = layer(toy(method, lora=loras[2])).dequantize(torch.float32) - before["weight"]
        assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("safe", [False, True])
def test_fusing_afterwards_raises_with_the_cure_and_loses_nothing(loras, safe):
    pipe = toy("fp8", dtype="float32")
    pipe.load_lora_weights(loras[0])
    expected = paint(pipe)
    with pytest.raises(dqc.DqcError, match="--lora"):
        pipe.fuse_lora(safe_fusing=safe)
    assert relative_error(paint(pipe), expected) < 0.01


def test_quantizing_or_saving_with_adapters_is_refused(loras, tmp_path):
    pipe = toy()
    pipe.load_lora_weights(loras[0])
    with pytest.raises(dqc.DqcError, match="fuse_lora"):
        dqc.quantize(pipe, "int8")
    with pytest.raises(dqc.DqcError, match="unload_lora_weights"):
        dqc.save(pipe, tmp_path / "out")


@pytest.mark.slow
def test_hot_swapping_does_not_recompile(loras):
    pipe, fresh = toy("fp8"), toy("fp8")
    pipe.enable_lora_hotswap(target_rank=4)
    pipe.load_lora_weights(loras[0], adapter_name="a")
    stats = compile_single_blocks(pipe, fullgraph=True)
    first, stats.forbid_recompiles = paint(pipe), True
    pipe.load_lora_weights(loras[1], adapter_name="a", hotswap=True)
    fresh.load_lora_weights(loras[1])
    assert relative_error(paint(pipe), paint(fresh)) < 0.2 * relative_error(first, paint(fresh))
    assert not torch.equal(paint(pipe, joint_attention_kwargs={"scale": 0.5}), paint(pipe))


def test_merging_while_streaming_equals_diffusers_fusing(loras, tmp_path, monkeypatch):
    both = write_lora(tmp_path, 4, text_encoder=True)
    fused = toy(dtype="float32")
    for name, file in (("a", loras[0]), ("b", both)):
        fused.load_lora_weights(file, adapter_name=name)
    fused.set_adapters(["a", "b"], [0.5, 1.0])
    fused.fuse_lora(components=["transformer", "text_encoder"])
    fused.unload_lora_weights()
    monkeypatch.setattr("dqc.checkpoint.tensor_files.COPY_PIECE", 1001)
    merged = toy(dtype="float32", lora={loras[0]: 0.5, both: 1})
    for part in ("transformer", "text_encoder"):
        torch.testing.assert_close(getattr(merged, part).state_dict(), getattr(fused, part).state_dict())
    flags = "-m", "int8", "--lora", f"{loras[0]}:0.5", "--lora", both, "-o", tmp_path / "out"
    assert dqc_command("quantize", TOY_FLUX, *flags).exit_code == 0
    assert torch.equal(paint(dqc.load(tmp_path / "out")), paint(toy("int8", lora=[f"{loras[0]}:0.5", both])))


def test_a_lone_model_takes_the_same_merge(loras):
    alone, whole = (dqc.load(source, "int8", lora=loras[0]) for source in (TOY_FLUX / "transformer", TOY_FLUX))
    torch.testing.assert_close(alone.state_dict(), whole.transformer.state_dict())


def test_a_kohya_file_merges_with_its_alpha(tmp_path):
    up, down, key = torch.randn(512, 2), torch.randn(2, 128), "lora_unet_double_blocks_0_img_mlp_0"
    stored = {f"{key}.lora_up.weight": up, f"{key}.lora_down.weight": down, f"{key}.alpha": torch.tensor(1.0)}
    save_file(stored, tmp_path / "kohya.safetensors")
    plain, merged = (
        toy(dtype="float32", lora=lora).transformer.transformer_blocks[0].ff.net[0].proj.weight
        for lora in (None, tmp_path / "kohya.safetensors")
    )
    torch.testing.assert_close(merged - plain, up @ down / 2)


def test_a_lora_that_cannot_be_merged_whole_is_refused(loras, tmp_path):
    stored = load_file(loras[0])
    stray = {
        name.replace("blocks.0", "blocks.9"): value.clone() for name, value in stored.items() if "blocks.0" in name
    }
    save_file(stored | stray, tmp_path / "deeper.safetensors")
    save_file({name: value[:, 1:].clone() for name, value in stored.items()}, tmp_path / "narrower.safetensors")
    dqc.save(toy("int8"), tmp_path / "quantized")
    cases = [
        (TOY_FLUX, tmp_path / "deeper.safetensors", "drop a part"),
        (TOY_FLUX, tmp_path / "narrower.safetensors", "another"),
        (TOY_FLUX, f"{loras[0]}:strong", "no usable scale"),
        (TOY_FLUX, "missing.safetensors", "not a .safetensors file here"),
        (tmp_path / "quantized", loras[0], "round twice"),
    ]
    for source, lora, message in cases:
        with pytest.raises(dqc.DqcError, match=message):
            dqc.load(source, lora=lora)
