"""The simulated card keeps CUDA's rules, or what passes on it would mean nothing."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dqc.backends.hardware import best_device
from tests.support.simulated_card import simulated_card


def test_values_are_real_and_the_device_follows_them(card):
    host = torch.randn(4, 4)
    there = host.to("cuda")
    with torch.device("cuda"):
        made = torch.ones(4)
    results = [there @ there, there.T, there[0], there.max(0).values, there.half(), host.type_as(there), made]
    results += [torch.as_tensor(host, device="cuda"), there * torch.tensor(2), there[torch.tensor([1])]]
    assert all(result.is_cuda and result.device == torch.device("cuda", 0) for result in results)
    assert not any(tensor.is_cuda for tensor in (host, there.cpu(), host.clone().copy_(there), there.to("meta")))
    assert torch.equal((there @ there).cpu(), host @ host)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda host, there: host + there, "same device"),
        (lambda host, there: torch.cat([there, host]), "same device"),
        (lambda host, there: nn.Linear(4, 4)(there), "same device"),
        (lambda host, there: host[there.long()], "indices"),
        (lambda host, there: there.numpy(), "numpy"),
        (lambda host, there: torch.randn(4, device="cuda", generator=torch.Generator()), "generator"),
        (lambda host, there: host.to("cuda:1"), "ordinal"),
    ],
)
def test_it_raises_where_cuda_does(card, mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.zeros(4), torch.zeros(4, device="cuda"))


def test_it_counts_where_the_host_waits(card):
    there = torch.ones(4, device="cuda")
    (there * 2).sum()
    torch.ones(4).to("cuda", non_blocking=True)
    assert not card.syncs
    there.sum().item(), bool(there[0]), there.cpu(), there[there > 0], torch.tensor([1], device="cuda")
    assert sum(card.syncs.values()) == 5
    assert all("test_simulation.py" in place for place in card.syncs)


def test_it_counts_each_storage_once_and_runs_out_at_its_cap():
    with simulated_card(memory=10_000) as card:
        first = torch.empty(1024, device="cuda")
        view = first[:1]
        del first
        assert torch.cuda.memory_allocated() == 4096
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            view.expand(2048) + 1
        assert torch.cuda.mem_get_info() == (10_000 - 4096, 10_000)
        del view
        assert (card.allocated, card.peak) == (0, 4096)


def test_a_backward_pass_is_on_the_card_and_counted(card):
    layer, x = nn.Linear(64, 64).cuda(), torch.randn(1000, 64, device="cuda", requires_grad=True)
    with torch.enable_grad():
        loss = checkpoint(lambda x: layer(x + torch.ones(64, device="cuda")).tanh(), x, use_reentrant=False).sum()
        card.reset_peak()
        before, (gradient,) = card.allocated, torch.autograd.grad(loss, x)
        assert gradient.is_cuda
        assert card.peak - before >= 2 * x.nbytes
        loss = (norm := nn.LayerNorm(64).cuda())(x).sum()
        norm.cpu()
        with pytest.raises(RuntimeError, match="same device"):
            loss.backward()


def test_other_threads_see_it(card):
    there, seen = torch.ones(1, device="cuda"), []
    thread = threading.Thread(target=lambda: seen.append((there + 1).is_cuda))
    thread.start()
    thread.join()
    assert seen == [True]


def test_it_leaves_no_trace():
    def state():
        return dict(vars(torch.cuda)), torch._scaled_mm, best_device(), torch.overrides._get_current_function_mode()

    with simulated_card():  # Imports add names to torch.cuda.
        pass
    before = state()
    with simulated_card(capability=(8, 6)):
        there = torch.ones(1, device="cuda")
        assert (best_device().type, torch.cuda.get_device_capability()) == ("cuda", (8, 6))
    assert state() == before
    assert not there.is_cuda
