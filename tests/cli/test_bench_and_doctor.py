import json

import pytest
import torch
from accelerate import init_empty_weights

import dqc
from dqc.backends import BACKENDS
from dqc.checkpoint.classes import find_class
from dqc.tools.bench.peers import Peer
from dqc.tools.bench.run import bench
from dqc.tools.bench.workloads import ARCHITECTURES, Architecture
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command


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
        assert row["speedup"]["bfloat16"] == rows["bfloat16"]["timing"]["seconds"] / row["timing"]["seconds"]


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
def test_doctor_reports_each_method_and_a_kernel_that_is_wrong(monkeypatch):
    monkeypatch.setattr(BACKENDS["cpu_torch"], "product", lambda inputs, weight: inputs @ weight.dequantize().T * 2)
    health = json.loads(dqc_command("doctor", "--device", "cpu", "--json").stdout)
    methods = {entry["method"]: entry for entry in health["methods"]}
    assert "off by" in methods["fp8"]["checks"]["cpu_torch"]
    assert "compute capability 8.9" in methods["fp8"]["why_not_native"]
    assert health["lpips"].startswith("alex")
    assert "cpu_torch FAILED" in dqc_command("doctor", "--device", "cpu").stdout
    dqc.backends.choice.forget_choices()
