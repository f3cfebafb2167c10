"""Stable Diffusion's trained decoder: fidelity, memory and speed of `int8`, beside torch.compile and OpenVINO.

To hold torch, oneDNN, OpenVINO and dqc to AVX2, set ATEN_CPU_CAPABILITY=avx2, ONEDNN_MAX_CPU_ISA=AVX2 and
MKL_ENABLE_INSTRUCTIONS=AVX2. OpenVINO takes part if `openvino` and `nncf` are installed.
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import sys
from collections.abc import Callable
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from diffusers import AutoencoderKL
from skimage import data, transform
from torch import Tensor, nn

import dqc
from dqc.backends import hardware
from dqc.backends.timing import time_in_turns
from dqc.tools.memory import PeakMemory

MODEL = "stabilityai/sd-vae-ft-mse"
CPU = torch.device("cpu")
# dqc's format was chosen on these, and OpenVINO is calibrated on them. None is scored.
TUNING_PHOTOGRAPHS = ("astronaut", "coffee")
PHOTOGRAPHS = ("chelsea", "rocket", "stereo_motorcycle", "immunohistochemistry")
BASELINE = "fp32"
Decode = Callable[[Tensor], Tensor]


class Decoder(nn.Module):
    def __init__(self, vae: AutoencoderKL) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents.to(self.vae.dtype), return_dict=False)[0].float()


class Contenders:
    def __init__(self, size: int, folder: Path) -> None:
        self.size, self.folder = size, folder
        self.vae = AutoencoderKL.from_pretrained(MODEL).eval().requires_grad_(False)

    def makers(self) -> dict[str, Callable[[], Decode]]:
        """Without BF16 instructions, FP32 is the fastest unquantized dtype by far."""
        makers: dict[str, Callable[[], Decode]] = {}
        dtypes = {BASELINE: torch.float32} | ({"bf16": torch.bfloat16} if hardware.cpu_has_bf16() else {})
        for name, dtype in dtypes.items():
            makers[name] = partial(self.eager, dtype)
            makers[f"{name}-compiled"] = partial(self.compiled, dtype)
            makers[f"{name}-fused"] = partial(self.eager, dtype, {"method": "none", "fuse_convolutions": True})
            makers[f"{name}-int8"] = partial(self.eager, dtype, {"method": "int8"})
        return makers | ({"openvino-int8": self.openvino} if find_spec("openvino") and find_spec("nncf") else {})

    def eager(self, dtype: torch.dtype, recipe: dict[str, object] | None = None) -> Decoder:
        vae = nn.Module.to(copy.deepcopy(self.vae), dtype)
        if recipe:
            dqc.quantize(vae, recipe)
        return Decoder(vae)

    def compiled(self, dtype: torch.dtype) -> Decode:
        """Whole, with channels last and for this one size: torch.compile at its best."""
        return torch.compile(self.eager(dtype).to(memory_format=torch.channels_last), dynamic=False)

    def openvino(self) -> Decode:
        """NNCF's post-training INT8, of the convolutions alone. Its defaults quantize more, and are further off."""
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # A benchmark reports to nobody.
        import nncf
        import openvino

        if not (file := self.folder / f"openvino-{self.size}.xml").exists():
            samples = [self.latents_of(name) for name in TUNING_PHOTOGRAPHS]
            model = openvino.convert_model(Decoder(self.vae), example_input=samples[0], input=samples[0].shape)
            calibration = nncf.Dataset([sample.numpy() for sample in samples])
            others = {node.get_type_name() for node in model.get_ops()} - {"Convolution", "Parameter", "Constant"}
            scope = nncf.IgnoredScope(types=sorted(others), validate=False)
            options = {"preset": nncf.QuantizationPreset.MIXED, "ignored_scope": scope, "subset_size": len(samples)}
            openvino.save_model(nncf.quantize(model, calibration, **options), file, False)
        precision = "bf16" if hardware.cpu_has_bf16() else "f32"
        settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": precision}
        run = openvino.compile_model(file, "CPU", settings)
        return lambda latents: torch.from_numpy(run(latents.numpy())[0])

    def latents_of(self, photograph: str) -> Tensor:
        if not (file := self.folder / f"{photograph}-{self.size}.pt").exists():
            pixels = getattr(data, photograph)()
            pixels = pixels[0] if isinstance(pixels, tuple) else pixels
            side = min(pixels.shape[:2])
            square = torch.from_numpy(transform.resize(pixels[:side, :side], (self.size, self.size))).float()
            torch.save(self.vae.encode(square.permute(2, 0, 1)[None] * 2 - 1).latent_dist.mean.contiguous(), file)
        return torch.load(file)

    @cached_property
    def latents(self) -> list[Tensor]:
        return [self.latents_of(name) for name in PHOTOGRAPHS]


def psnr(picture: Tensor, reference: Tensor) -> float:
    return 10 * (4 / (picture.clamp(-1, 1) - reference.clamp(-1, 1)).square().mean()).log10().item()


def fidelity_and_memory(contenders: Contenders, names: list[str]) -> None:
    """The memory is what a decode adds to the process at its peak, so it leaves the weights out."""
    print(f"{'':14} {'peak MB':>8}  dB from FP32: {', '.join(PHOTOGRAPHS)}")
    references: list[Tensor] = []
    for name in names:
        decode = contenders.makers()[name]()
        pictures = [decode(latents) for latents in contenders.latents[:-1]]
        ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed and kept would hide the growth.
        with PeakMemory(CPU) as peak:
            pictures.append(decode(contenders.latents[-1]))
        references = references or pictures
        scores = " ".join(f"{psnr(*pair):5.1f}" for pair in zip(pictures, references, strict=True))
        print(f"{name:14} {(peak.bytes - peak.start) / 1e6:8.0f}  {scores}", flush=True)


def speed(contenders: Contenders, names: list[str], rounds: int) -> None:
    """Each one's best round, so the first warms up."""
    calls = {name: partial(contenders.makers()[name](), contenders.latents[0]) for name in names}
    timings = time_in_turns(calls, CPU, rounds)
    for name, timing in timings.items():
        print(f"{name:14} {timing.fastest:6.2f} s {timings[BASELINE].fastest / timing.fastest:5.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["fidelity", "speed"])
    parser.add_argument("--size", type=int, default=256, help="of the picture's side")
    parser.add_argument("--only", nargs="+", help="these contenders, beside FP32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("out/decoder"), help="keeps latents and OpenVINO's model")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    contenders = Contenders(options.size, options.out)
    names = list(dict.fromkeys([BASELINE, *(options.only or contenders.makers())]))
    if unknown := set(names) - contenders.makers().keys():
        parser.error(f"{', '.join(unknown)} cannot run here. Choose from: {', '.join(contenders.makers())}")
    print(f"{options.size} px on {hardware.describe(CPU)}")
    with torch.no_grad():
        if options.measure == "speed":
            speed(contenders, names, options.rounds)
        else:
            fidelity_and_memory(contenders, names)


if __name__ == "__main__":
    main()
