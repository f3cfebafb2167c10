"""The things that a server does to a model, in combination."""

import copy
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig

import dqc
from dqc.quant_methods import METHODS
from tests.support.forks import two_ranks
from tests.support.loras import write_lora
from tests.support.models import compile_single_blocks, flux, paint, relative_error, run_flux, toy

CPU = torch.device("cpu")


def group(pipe, **options):
    pipe.transformer.enable_group_offload(CPU, **{"num_blocks_per_group": 1} | options)


OFFLOADS = {
    "none": lambda pipe, folder: None,
    "model": lambda pipe, folder: pipe.enable_model_cpu_offload(device=CPU),
    "group": lambda pipe, folder: group(pipe),
    "disk": lambda pipe, folder: group(pipe, offload_to_disk_path=str(folder / "offload")),
    # What enable_sequential_cpu_offload does to each model. It would name the CPU "cpu:0", which accelerate trips on.
    "sequential": lambda pipe, folder: accelerate.cpu_offload(pipe.transformer, CPU),
    "leaf": lambda pipe, folder: group(pipe, offload_type="leaf_level"),
}
UNCOMPILABLE = ("sequential", "leaf")
# (LoRA, compile, reload): any two of the three take all four pairs of values.
SWITCHES = [(False, False, False), (False, True, True), (True, False, True), (True, True, False)]
# Offloading and reloading see only how a layer is stored: as bytes, packed under block scales, or trellis-coded.
STORAGE_KINDS = ("int8", "nvfp4", "w4a8")
CASES = [
    (method, offload, *SWITCHES[(row + column) % 4])
    for row, method in enumerate(dict.fromkeys((*STORAGE_KINDS, *METHODS)))
    for column, offload in enumerate(OFFLOADS)
]


def in_its_tier(method, offload, adapted, compiled, reloaded):
    marks = []
    if method not in STORAGE_KINDS:
        marks.append(pytest.mark.sweep)
    if method != "int8" or compiled:
        marks.append(pytest.mark.slow)
    return pytest.param(method, offload, adapted, compiled, reloaded, marks=marks)


def test_the_cases_cover_every_pair():
    cases_in_ci = [case for case in CASES if case[0] in STORAGE_KINDS]
    for a, b in itertools.combinations(zip(*cases_in_ci, strict=True), 2):
        assert set(zip(a, b, strict=True)) == set(itertools.product(a, b))


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return write_lora(tmp_path_factory.mktemp("lora"), 1)


@pytest.mark.parametrize(
    ("method", "offload", "adapted", "compiled", "reloaded"),
    [in_its_tier(*case) for case in CASES],
)
def test_offload_compile_and_reload_leave_the_picture_as_it_is(
    lora, tmp_path, method, offload, adapted, compiled, reloaded
):
    plain = pipe = toy(method)
    if reloaded:
        dqc.save(plain, tmp_path / "out")
        pipe = dqc.load(tmp_path / "out")
    for own in {plain, pipe} if adapted else ():
        own.load_lora_weights(lora)
    expected = paint(plain)
    OFFLOADS[offload](pipe, tmp_path)
    if compiled and offload in UNCOMPILABLE:
        with pytest.raises(dqc.DqcError, match="block-level group offloading"):
            dqc.compile_blocks(pipe)
        compiled = False
    stats = compiled and dqc.compile_blocks(pipe, backend="eager", fullgraph=True)
    assert torch.equal(paint(pipe), expected)
    assert not compiled or stats.graphs == 2


@pytest.mark.parametrize("offload", ["group", "disk", "sequential", "leaf"])
def test_quantizing_after_offloading_is_refused(offload, tmp_path):
    pipe = toy()
    OFFLOADS[offload](pipe, tmp_path)
    with pytest.raises(dqc.DqcError, match="offload afterwards"):
        dqc.quantize(pipe, "int8")


@pytest.mark.parametrize("offload", ["disk", "sequential"])
def test_saving_weights_that_are_not_at_hand_is_refused(offload, tmp_path):
    pipe = toy("int8")
    OFFLOADS[offload](pipe, tmp_path)
    with pytest.raises(dqc.DqcError, match="before offloading"):
        dqc.save(pipe, tmp_path / "out")


@pytest.mark.parametrize("method", ["fp8", "int8", "mxfp4"])
def test_fusing_qkv_first_gives_the_same_result_however_unlike_they_are(method):
    apart = flux()
    for block in (*apart.transformer_blocks, *apart.single_transformer_blocks):
        block.attn.to_q.weight.mul_(100)
        block.attn.to_k.weight.div_(100)
    fused = copy.deepcopy(apart)
    fused.fuse_qkv_projections()
    for model in (apart, fused):
        dqc.quantize(model, method)
    assert fused.transformer_blocks[0].attn.to_qkv.spec.method == method
    assert relative_error(run_flux(fused), run_flux(apart)) < 1e-5
    with pytest.raises(dqc.DqcError, match="before quantizing"):
        apart.fuse_qkv_projections()


def test_patterns_follow_layers_into_their_fused_name():
    model = flux()
    model.fuse_qkv_projections()
    with pytest.raises(dqc.DqcError, match="fused into"):
        dqc.quantize(model, {"method": "int8", "ignore": ["*.to_v"]})
    methods = {row.name: row.method for row in dqc.quantize(model, {"method": "int8", "ignore": ["*.to_[qkv]"]})}
    assert [methods[f"transformer_blocks.0.attn.{name}"] for name in ("to_qkv", "to_added_qkv")] == ["none", "int8"]


def test_from_pipe_and_deep_copy_keep_the_stored_bytes():
    pipe = toy("fp8")
    expected, scale = paint(pipe), pipe.transformer.transformer_blocks[0].attn.to_q.weight_scale.clone()
    assert torch.equal(paint(copy.deepcopy(pipe)), expected)
    other = diffusers.FluxImg2ImgPipeline.from_pipe(pipe, dtype=torch.float32)
    assert torch.equal(other.transformer.transformer_blocks[0].attn.to_q.weight_scale, scale)
    assert relative_error(paint(other, image=expected.float(), strength=0.5), expected) < 0.3


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_inference_mode_and_autocast(compiled):
    with torch.inference_mode():
        pipe = toy("int8", dtype="float32")
    expected = paint(pipe)
    if compiled:
        compile_single_blocks(pipe, fullgraph=True)
    with torch.inference_mode():
        assert torch.equal(paint(pipe), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert 0 < relative_error(paint(pipe), expected) < 0.05


@pytest.mark.parametrize("compiled", [False, True])
def test_calls_from_several_threads(compiled):
    model, sizes = flux(dual=0), list(range(8, 40))
    dqc.quantize(model, {"method": "int8", "overrides": {"*.proj_mlp": "mxfp4"}})
    expected = [run_flux(model, size) for size in sizes]
    stats = compiled and dqc.compile_blocks(model, backend="eager")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda size: run_flux(model, size)), sizes))
    assert all(map(torch.equal, results, expected))
    assert not compiled or stats.graphs == 1


def with_first_block_cache(pipe):
    pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=0.5))


def with_cache_dit(pipe):
    import cache_dit

    cache_dit.enable_cache(
        pipe, cache_config=cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.5)
    )


@pytest.mark.parametrize("enable_cache", [with_first_block_cache, with_cache_dit])
@pytest.mark.slow
def test_step_caches_skip_compiled_blocks_as_they_skip_eager_ones(enable_cache):
    pictures, calls = [], []
    for compiled in (False, True):
        pipe = toy("int8")
        if compiled:
            dqc.compile_blocks(pipe, backend="eager", fullgraph=True)
        enable_cache(pipe)
        last = pipe.transformer.single_transformer_blocks[-1]
        if not compiled:
            last.proj_out.register_forward_hook(lambda *arguments: calls.append(1))
        pictures.append(paint(pipe, steps=8))
    assert 0 < len(calls) < 8
    assert torch.equal(*pictures)


@pytest.mark.slow
def test_context_parallelism_on_two_gloo_ranks():
    printed, _ = two_ranks("-m", "tests.support.context_parallel")
    errors = json.loads(printed.splitlines()[-1])
    assert max(errors["eager"], errors["compiled"]) < 1e-3
    assert errors["tokens on a rank"] == 10
    assert errors["sparse"] < errors["sparse against exact"] / 100
