"""dqc's calls of other projects' attention kernels, held to those projects' own code as far as a CPU can run it.

`make setup` puts FlashAttention 3 and 4 into `peers` in the environment, where no library finds them by accident.
"""

import ast
import inspect
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from dqc.backends.attention import kernels
from dqc.backends.attention.problem import AttentionProblem, Masking, Operands, exact_attention, fault, usual_operands
from tests.support.simulated_card import simulated_card

PEERS = {peer.name: peer for peer in kernels.PEERS}
SOURCES = Path(sys.prefix, "peers")
CPU, META, CARD = torch.device("cpu"), torch.device("meta"), torch.device("cuda", 0)


def problem_on(device, **settings):
    return AttentionProblem("int8", torch.bfloat16, device, 64, 64, **settings)


def install(monkeypatch, **functions):
    monkeypatch.setattr(kernels, "_installed", lambda module: SimpleNamespace(**functions))


def signature_in(file, name):
    """Of a function whose module needs a GPU to be imported."""
    (function,) = (node for node in ast.parse(file.read_text()).body if getattr(node, "name", None) == name)
    for argument in ast.walk(function.args):
        argument.annotation = None
    return inspect.signature(eval(f"lambda {ast.unparse(function.args)}: None"))


@pytest.mark.parametrize(
    ("name", "file", "wrap"),
    [
        ("flash_attention_3", "fa3_fwd_interface.py", lambda out: out),
        ("flash_attention_4", "flash_attn/cute/interface.py", lambda out: (out, None)),
    ],
)
def test_flash_attention_gets_each_argument_under_its_own_name(name, file, wrap, monkeypatch):
    def flash_attn_func(*arguments, **keywords):
        call = signature_in(SOURCES / file, "flash_attn_func").bind(*arguments, **keywords)
        assert call.arguments.keys() == {"q", "k", "v", "softmax_scale"}
        tensors = (call.arguments[part].transpose(1, 2) for part in "qkv")
        return wrap(exact_attention(Operands(*tensors, None, False, call.arguments["softmax_scale"])))

    install(monkeypatch, flash_attn_func=flash_attn_func)
    assert fault(problem_on(CPU, is_grouped=True), PEERS[name]) is None


def test_flash_attention_3s_own_interface_gives_the_right_shape(monkeypatch):
    for module in ("fa3_fwd", "fa3_fwd._C"):
        monkeypatch.setitem(sys.modules, module, ModuleType(module))
    install(monkeypatch, flash_attn_func=runpy.run_path(str(SOURCES / "fa3_fwd_interface.py"))["flash_attn_func"])
    operands = usual_operands(problem_on(META, is_grouped=True), 4, 10, 30)
    assert PEERS["flash_attention_3"].attend(operands, "int8").shape == (1, 10, 4, 64)


@pytest.mark.parametrize("masking", [None, Masking(torch.bool, False), Masking(torch.float32, True)], ids=str)
def test_cudnn_gets_torchs_arguments_and_the_mask_as_a_bias(masking, monkeypatch):
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention
    names = [argument.name for argument in operator.default._schema.arguments]
    operands = usual_operands(problem_on(META, masking=masking), 2, 10, 30)
    assert PEERS["cudnn_attention"].attend(operands, "int8").shape[1:] == (10, 2, 64)

    def on_a_cpu(*arguments, **keywords):
        given = dict(zip(names, arguments, strict=False)) | keywords
        assert masking is None or given["attn_bias"].dtype == torch.bfloat16
        tensors = (given[name] for name in ("query", "key", "value", "attn_bias"))
        return [exact_attention(Operands(*tensors, given.get("is_causal", False), given["scale"])).transpose(1, 2)]

    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_cudnn_attention", on_a_cpu)
    assert fault(problem_on(CPU, masking=masking), PEERS["cudnn_attention"]) is None


@pytest.mark.parametrize("masking", [None, Masking(torch.bool, False), Masking(torch.float32, True)], ids=str)
def test_comfy_kitchens_own_validation_takes_the_call(masking, monkeypatch):
    from comfy_kitchen import sage_attention

    def int8_attention(*arguments, **keywords):
        given = inspect.signature(sage_attention.int8_attention).bind(*arguments, **keywords).arguments
        tensors = [given[part] for part in "qkv"]
        mask = sage_attention._validate_inputs(*tensors, given["attn_mask"])
        return exact_attention(Operands(*tensors, mask, False, given["scale"])).transpose(1, 2)

    assert PEERS["comfy_kitchen"].package is sage_attention
    assert not sage_attention.is_available(CPU)
    monkeypatch.setattr(sage_attention, "is_available", lambda device: True)
    install(monkeypatch, int8_attention=int8_attention)
    with simulated_card():
        assert fault(problem_on(CARD, masking=masking, is_grouped=True), PEERS["comfy_kitchen"]) is None


@pytest.mark.parametrize(
    ("capability", "settings", "willing"),
    [
        ((8, 9), {}, set(PEERS) - {"sageattention_fp8"}),
        ((10, 0), {}, {"flash_attention_4", "cudnn_attention", "comfy_kitchen"}),
        ((9, 0), {"masking": Masking(torch.bool, False)}, {"cudnn_attention", "comfy_kitchen"}),
        ((9, 0), {"is_causal": True}, set()),
    ],
)
def test_a_peer_is_offered_only_what_it_takes(capability, settings, willing, monkeypatch):
    install(monkeypatch, is_available=lambda device: True)
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr("dqc.backends.hardware.cuda_capability", lambda device: capability)
    assert {name for name, peer in PEERS.items() if not peer.refusal(problem_on(CARD, **settings))} == willing


def test_a_missing_peer_is_passed_over_quietly_and_a_broken_one_with_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "broken_peer.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    assert kernels._installed("missing_peer.interface") is None
    assert caplog.text == ""
    assert kernels._installed("broken_peer") is None
    assert "undefined symbol" in caplog.text
