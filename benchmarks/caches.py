"""The step cache beside those of diffusers, cache-dit and SGLang, each run by its own code, on the toy in FP32."""

from __future__ import annotations

import contextlib
import io
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

import dqc
from benchmarks.table import Table, run
from benchmarks.toy import FIRST_SEARCHED, FIRST_UNSEEN, STEPS, guided_by, psnr, toy_prompts
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX

GUIDANCES = {"Unguided": 1, "Guidance 3": 3}
# The steps that each cache is set to compute, as nearly as its settings allow.
AIM = 9
PROMPTS = toy_prompts()
# A seed and a pipeline's arguments -> a picture, from 0 to 1.
Paint = Callable[..., Tensor]


class Judge:
    """Scores against the same pipeline with no cache. A step that stops short of the last block counts as free."""

    def __init__(self, paint: Paint, transformer: Any, samples: int, columns: Iterable[str] = GUIDANCES) -> None:
        self.paint, self.seeds, self.calls = paint, range(FIRST_UNSEEN, FIRST_UNSEEN + samples), 0
        transformer.single_transformer_blocks[-1].attn.register_forward_hook(self._count)
        self.references = {column: self._run(GUIDANCES[column]) for column in columns}

    def cell(self, column: str, **arguments: Any) -> str:
        pictures, calls = self._run(GUIDANCES[column], **arguments)
        expected, all_calls = self.references[column]
        return f"{psnr(pictures, expected).mean():.1f} ({round(STEPS * calls / all_calls, 1):g})"

    def row(self, **arguments: Any) -> dict[str, str]:
        return {column: self.cell(column, **arguments) for column in self.references}

    def table(self, rows: dict[str, dict[str, str]]) -> Table:
        method = (
            f"The toy's mean PSNR against all {STEPS} steps, on {len(self.seeds)} samples in FP32. In brackets are "
            f"the steps computed; peers are set to about {AIM}."
        )
        return Table(method=method, subject="Cache", rows=rows)

    def _run(self, guidance: float, **arguments: Any) -> tuple[Tensor, int]:
        self.calls = 0
        pictures = torch.cat([self.paint(seed, **guided_by(guidance), **arguments) for seed in self.seeds])
        return 2 * pictures - 1, self.calls

    def _count(self, *unused: object) -> None:
        self.calls += 1


def in_diffusers(samples: int = 8) -> Table:
    """dqc's, diffusers' own and cache-dit's."""
    pipe = dqc.load(TOY_FLUX, dtype="float32")
    pipe.set_progress_bar_config(disable=True)
    _tell_the_step(pipe)

    def paint(seed: int, steps: int = STEPS, **arguments: Any) -> Tensor:
        arguments |= TOY_ARGUMENTS | {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(seed)}
        return pipe(PROMPTS[seed], output_type="pt", **arguments).images

    judge = Judge(paint, pipe.transformer, samples)
    rows = {"Just fewer steps": judge.row(steps=AIM)}
    for name, config in _diffusers_configs(pipe, _magnitude_ratios(pipe.transformer, paint)):
        pipe.transformer.enable_cache(config)
        rows[f"diffusers {name}"] = judge.row()
        pipe.transformer.disable_cache()
    rows["cache-dit DBCache with TaylorSeer"] = dict(_cache_dit_cells(pipe, judge))
    dqc.quantize(pipe, {"method": "none", "step_cache": AIM / STEPS})
    return judge.table({"`step_cache`": judge.row()} | rows)


def _magnitude_ratios(transformer: Any, paint: Paint) -> list[float]:
    """MagCache's calibration, which it only prints."""
    transformer.enable_cache(diffusers.MagCacheConfig(calibrate=True))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        paint(FIRST_SEARCHED)
    transformer.disable_cache()
    return [float(word) for word in re.findall(r"\[([\d., ]+)\]", printed.getvalue())[0].split(",")]


def _diffusers_configs(pipe: Any, ratios: list[float]) -> Iterator[tuple[str, Any]]:
    def as_video(module: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
        return list(pipe._unpack_latents(kwargs["hidden_states"], 64, 64, 4)[:, :, None])

    lite = {"disable_cache_before_step": 2, "use_lite_mode": True, "taylor_factors_dtype": torch.float32}
    yield "TaylorSeer", diffusers.TaylorSeerCacheConfig(cache_interval=4, **lite)
    yield "MagCache", diffusers.MagCacheConfig(0.5, 2, 0.04, STEPS, ratios)
    yield "SeaCache", diffusers.SeaCacheConfig(0.4, max_consecutive_cached=0, power_exp=2, raw_vision_callback=as_video)


def _tell_the_step(pipe: Any) -> None:
    """FluxPipeline does not tell SeaCache which step it is, and then that skips nothing."""
    context = pipe.transformer.cache_context

    def with_step(name: str, **given: Any) -> Any:
        index = pipe.scheduler.step_index or 0
        step = {"step_index": index, "sigma": float(pipe.scheduler.sigmas[index]), "num_inference_steps": STEPS}
        return context(name, **given | step)

    pipe.transformer.cache_context = with_step


def _cache_dit_cells(pipe: Any, judge: Judge) -> Iterator[tuple[str, str]]:
    import cache_dit

    for column, guidance in GUIDANCES.items():
        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.2, enable_separate_cfg=guidance != 1
        )
        cache_dit.enable_cache(pipe, cache_config=config, calibrator_config=cache_dit.TaylorSeerCalibratorConfig(1))
        yield column, judge.cell(column)
        cache_dit.disable_cache(pipe)


def in_sglang(samples: int = 8) -> Table:
    """Spectrum, in SGLang's own pipeline. For FLUX, its only other cache is cache-dit's."""
    host = import_module("tests.support.sglang_on_cpu")
    with tempfile.TemporaryDirectory() as folder:
        host.start(Path(folder, "rendezvous"))
        pipeline = host.toy_pipeline()

        def paint(seed: int, **arguments: Any) -> Tensor:
            return host.picture(pipeline, PROMPTS[seed], STEPS, seed=seed, **arguments)

        judge = Judge(paint, pipeline.modules["transformer"], samples, ["Unguided"])
        spectrum = {"warmup_steps": 2, "window_size": 3, "flex_window": 0.25, "w": 0.5}
        table = judge.table({"SGLang Spectrum": judge.row(enable_spectrum=True, spectrum_params=spectrum)})
    table.method += " SGLang gives FLUX's two guidance branches one history, so it runs unguided."
    return table


if __name__ == "__main__":
    with torch.no_grad():
        run(in_diffusers, in_sglang)
