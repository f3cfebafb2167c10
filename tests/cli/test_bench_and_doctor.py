import copy
import itertools
import json
import re
import weakref

import pytest
import torch
from accelerate import init_empty_weights

import dqc
from dqc.backends import BACKENDS
from dqc.backends.check import Trial
from dqc.backends.timing import Timing
from dqc.models.classes import find_class
from dqc.tools.bench.run import Peer, bench, installed_peers
from dqc.tools.bench.workloads import ARCHITECTURES, Architecture
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command
from tests.support.simulated_card import simulated_card


@pytest.mark.parametrize(
    "workload", [("flux-tiny",), (TOY_FLUX, "--height", 64, "--width", 64)], ids=["shape", "model"]
)
def test_bench_times_methods_beside_both_dense_dtypes(workload):
    result = dqc_command("bench", *workload, "-m", "int8", "-m", "mxfp4", "--no-peers", "--rounds", 3, "--json")
    rows = {row["name"]: row for row in json.loads(result.stdout)["rows"]}
    assert set(rows) == {"float32", "bfloat16", "dqc int8", "dqc mxfp4"}
    assert rows["float32"]["weight_bytes"] > rows["dqc int8"]["weight_bytes"] > rows["dqc mxfp4"]["weight_bytes"]
    assert 0 < rows["dqc int8"]["relative_error"] < rows["dqc mxfp4"]["relative_error"]
    for row in rows.values():
        assert row["timing"]["fastest"] <= row["timing"]["seconds"] <= row["timing"]["slowest"]
        assert set(row["speedup"]) == {"float32", "bfloat16"}


def test_bench_holds_one_contender_at_a_time_and_pairs_each_with_the_baseline(monkeypatch):
    """The machine slows down between contenders, which must not show in the ratios."""
    models, slowdown = [], itertools.count(1)

    def watch(model, plan, method):
        assert [earlier() for earlier in models] == [None] * len(models)
        models.append(weakref.ref(model))
        return model

    def time_in_turns(functions, device, rounds):
        drift = next(slowdown)
        seconds = {name: drift * {"float32": 4, "bfloat16": 8}.get(name, 2) for name in functions}
        return {name: Timing(seconds=time, fastest=time, slowest=time) for name, time in seconds.items()}

    monkeypatch.setattr("dqc.tools.bench.run.time_in_turns", time_in_turns)
    peers = [Peer("first", watch), Peer("second", watch)]
    rows = bench("flux-tiny", {"int8": dqc.Recipe.of("int8")}, peers=peers, rounds=1).rows
    assert [row.speedup for row in rows[2:]] == [{"float32": 2, "bfloat16": 4}] * 3
    assert [row.relative_error for row in rows[3:]] == [0, 0]


def test_torchao_leaves_the_modulation_in_bf16_beside_w8a8_layers():
    (torchao,) = (peer for peer in installed_peers() if peer.package == "torchao")
    model = ARCHITECTURES["flux-tiny"].build("flux-tiny", torch.device("cpu"), torch.float32).model
    block = torchao.quantize(model, dqc.quantize(copy.deepcopy(model), "int8"), "int8").single_transformer_blocks[0]
    assert type(block.norm.linear.weight) is torch.nn.Parameter
    assert type(block.proj_mlp.weight) is not torch.nn.Parameter


def test_a_contender_that_crashes_or_gives_nan_gets_no_time():
    def poison(model, plan, method):
        model.proj_out.bias.fill_(torch.nan)
        return model

    peers = [Peer("crashing", lambda *arguments: 1 / 0), Peer("poisoned", poison)]
    rows = bench("flux-tiny", {"int8": dqc.Recipe.of("int8")}, peers=peers, rounds=1).rows
    failures = {row.name: row.failure.partition(":")[0] for row in rows if row.timing is None}
    assert failures == {"crashing int8": "ZeroDivisionError", "poisoned int8": "FloatingPointError"}


@pytest.mark.parametrize(("name", "billions"), [("flux", 11.9), ("qwen-image", 20.4), ("wan", 14.3)])
def test_named_shapes_have_their_models_size_and_accept_their_inputs(name, billions):
    real = ARCHITECTURES[name]
    with init_empty_weights():
        model = find_class("diffusers", real.class_name)(**real.config, **real.depths)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.05)
    narrow = Architecture(real.class_name, real.inputs, 2, 3, real.depths, real.config | {"num_attention_heads": 1})
    workload = narrow.build(name, torch.device("cpu"), torch.float32, blocks=1)
    assert workload.forward(workload.model, torch.float32)().isfinite().all()


@pytest.mark.usefixtures("with_lpips")
def test_doctor_reports_each_methods_time_and_a_kernel_that_is_wrong(monkeypatch):
    monkeypatch.setattr("dqc.tools.doctor.CPU_FEATURES", 128)
    monkeypatch.setattr(BACKENDS["cpu_torch"], "product", lambda inputs, weight: inputs @ weight.dequantize().T * 2)
    monkeypatch.setattr(Trial, "seconds", lambda trial, backend: 1.0 if backend.native else 3.0)
    monkeypatch.setattr(Trial, "unquantized_seconds", lambda trial: 2.0)
    health = json.loads(dqc_command("doctor", "--device", "cpu", "--json").stdout)
    methods = {entry["method"]: entry for entry in health["methods"]}
    assert "off by" in methods["fp8"]["checks"]["cpu_torch"]
    assert "compute capability 8.9" in methods["fp8"]["why_not_native"]
    assert (methods["int8"]["relative_time"], methods["fp8"]["relative_time"]) == (0.5, 1.5)
    assert health["recommended_method"] == "int8"
    assert health["lpips"].startswith("alex")
    printed = dqc_command("doctor", "--device", "cpu").stdout
    assert "FAILED" in printed
    assert re.search(r"Slower than unquantized here: .*fp8 \(1.5×\).* Faster: int8", printed)


@pytest.mark.usefixtures("with_lpips")
def test_doctor_says_what_a_card_without_triton_loses(monkeypatch):
    monkeypatch.setattr("dqc.tools.doctor.CARD_FEATURES", 128)
    monkeypatch.setattr("dqc.tools.doctor.METHODS", ["int8"])
    with simulated_card(capability=(8, 9), memory=10**7):
        health = json.loads(dqc_command("doctor", "--device", "cuda", "--json").stdout)
    assert health["methods"][0]["kernel"] == "int_mm"
    assert "pip install triton" in health["notes"][0]
