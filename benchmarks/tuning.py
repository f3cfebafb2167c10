"""What `dqc tune --goal speed` gains, end to end. For the UNet it downloads ddpm-cifar10-32."""

from __future__ import annotations

from typing import Any

import torch

import dqc
from benchmarks.fidelity import DDPM
from benchmarks.table import Table, run
from benchmarks.toy import STEPS, guided_by, toy_prompts
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX


def _tuned(name: str, model: Any, compile: bool, **options: Any) -> Table:
    tuning = dqc.tune(model, goal="speed", steps=STEPS, compile=compile, **options)
    assert tuning.speed is not None
    result, fewer_steps = tuning.speed.result, tuning.speed.fewer_steps
    cells = {
        "Speed": f"{tuning.speed.speedup:.1f}×",
        "Steps": str(result.computed_steps),
        "dB": f"{result.psnr.mean:.1f}" if tuning.passed else f"{result.psnr.mean:.1f}, missed",
        "Just fewer steps, dB": f"{fewer_steps.psnr.mean:.1f}" if fewer_steps else "",
    }
    method = (
        f"`dqc tune --goal speed` at {STEPS} steps, {'compiled' if compile else 'eager'} and end to end, "
        f"confirmed on {result.samples} unseen samples."
    )
    return Table(method=method, subject="Budget", rows={name: cells})


def toy(min_psnr: float = 45, guidance: float = 1, prompts: int = 32, compile: bool = False) -> Table:
    """Half of the prompts are for the search."""
    name = f"Toy, {min_psnr:g} dB" if guidance == 1 else f"Toy at guidance {guidance:g}, {min_psnr:g} dB"
    arguments = TOY_ARGUMENTS | guided_by(guidance)
    return _tuned(name, TOY_FLUX, compile, prompts=toy_prompts(prompts), min_psnr=min_psnr, arguments=arguments)


def unet(max_lpips: float = 0.01, seeds: int = 8, compile: bool = False) -> Table:
    """Under DDIM."""
    name = f"UNet, LPIPS {max_lpips:g}"
    return _tuned(name, DDPM, compile, seeds=seeds, max_lpips=max_lpips, scheduler="DDIMScheduler")


if __name__ == "__main__":
    with torch.no_grad():
        run(toy, unet)
