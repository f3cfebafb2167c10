"""Stable Diffusion's trained decoder: fidelity, memory and speed of `int8`, beside torch.compile and OpenVINO.

To hold torch, oneDNN, OpenVINO and dqc to AVX2, set ATEN_CPU_CAPABILITY=avx2, ONEDNN_MAX_CPU_ISA=AVX2 and
MKL_ENABLE_INSTRUCTIONS=AVX2. OpenVINO takes part if `openvino` and `nncf` are installed.
"""

from __future__ import annotations

import copy
import ctypes
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from diffusers import AutoencoderKL
from skimage import data, transform
from torch import Tensor, nn

import dqc
from benchmarks.table import Table, run
from dqc.backends import hardware
from dqc.backends.timing import time_in_turns
from dqc.io.keys import key_of
from dqc.tools.memory import PeakMemory

MODEL = "stabilityai/sd-vae-ft-mse"
CPU = torch.device("cpu")
# dqc's format was chosen on these, and OpenVINO is calibrated on them. None is scored.
TUNING_PHOTOGRAPHS = ("astronaut", "coffee")
# The hardest come first, so that a short run flatters nothing.
PHOTOGRAPHS = ("stereo_motorcycle", "immunohistochemistry", "rocket", "chelsea")
CALIBRATION_SIZE = 256
ROUNDS = 5
CALIBRATED = Path("out/decoder")
Decode = Callable[[Tensor], Tensor]


class Decoder(nn.Module):
    def __init__(self, vae: AutoencoderKL) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents.to(self.vae.dtype), return_dict=False)[0].float()


class Contenders:
    def __init__(self, size: int) -> None:
        self.size = size
        self.vae = AutoencoderKL.from_pretrained(MODEL).eval().requires_grad_(False)

    def decoders(self, peers: bool) -> dict[str, Decode]:
        """Without BF16 instructions, FP32 is the fastest unquantized dtype by far."""
        decoders: dict[str, Decode] = {"FP32": self.eager(torch.float32)}
        fastest = torch.float32
        if hardware.cpu_has_bf16():
            fastest = torch.bfloat16
            decoders["BF16"] = self.eager(fastest)
        if peers:
            decoders["torch.compile"] = self.compiled(fastest)
        if peers and find_spec("openvino") and find_spec("nncf"):
            decoders["OpenVINO INT8"] = self.openvino()
        decoders["`int8`"] = self.eager(torch.float32, {"method": "int8"})
        if fastest is torch.bfloat16:
            decoders["`int8` in BF16"] = self.eager(fastest, {"method": "int8"})
        return decoders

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

        # Calibrating is slow, and serves every size and processor.
        folder = CALIBRATED / key_of(nncf.__version__, openvino.__version__, Path(__file__).read_text())
        if not folder.exists():
            samples = [self.latents_of(name, CALIBRATION_SIZE) for name in TUNING_PHOTOGRAPHS]
            model = openvino.convert_model(Decoder(self.vae), example_input=samples[0][..., :8, :8])
            model.reshape(list(samples[0].shape))
            calibration = nncf.Dataset([sample.numpy() for sample in samples])
            others = {node.get_type_name() for node in model.get_ops()} - {"Convolution", "Parameter", "Constant"}
            scope = nncf.IgnoredScope(types=sorted(others), validate=False)
            options = {"preset": nncf.QuantizationPreset.MIXED, "ignored_scope": scope, "subset_size": len(samples)}
            unfinished = folder.with_suffix(".part")
            unfinished.mkdir(parents=True, exist_ok=True)
            openvino.save_model(nncf.quantize(model, calibration, **options), unfinished / "model.xml", False)
            unfinished.rename(folder)
        model = openvino.Core().read_model(folder / "model.xml")
        model.reshape([1, self.vae.config.latent_channels, self.size // 8, self.size // 8])
        precision = "bf16" if hardware.cpu_has_bf16() else "f32"
        settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": precision}
        compiled = openvino.compile_model(model, "CPU", settings)
        return lambda latents: torch.from_numpy(compiled(latents.numpy())[0])

    def latents_of(self, photograph: str, size: int) -> Tensor:
        pixels = getattr(data, photograph)()
        pixels = pixels[0] if isinstance(pixels, tuple) else pixels
        side = min(pixels.shape[:2])
        square = torch.from_numpy(transform.resize(pixels[:side, :side], (size, size))).float()
        return self.vae.encode(square.permute(2, 0, 1)[None] * 2 - 1).latent_dist.mean.contiguous()


def psnr(picture: Tensor, reference: Tensor) -> float:
    return 10 * (4 / (picture.clamp(-1, 1) - reference.clamp(-1, 1)).square().mean()).log10().item()


class Decoding(NamedTuple):
    picture: Tensor
    # What it added to the process at its peak, so the weights are left out.
    peak_bytes: int

    @classmethod
    def of(cls, decode: Decode, latents: Tensor) -> Decoding:
        ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed and kept would hide the growth.
        with PeakMemory(CPU) as peak:
            picture = decode(latents)
        return cls(picture, peak.bytes - peak.start)


@torch.no_grad()
def decoder(
    size: int = 256,
    photographs: Annotated[int, typer.Option(min=2, max=len(PHOTOGRAPHS))] = len(PHOTOGRAPHS),
    peers: bool = True,
) -> Table:
    """Scoring the contenders warms them up. They are then timed on the last photograph."""
    contenders = Contenders(size)
    decoders = contenders.decoders(peers)
    decodings: dict[str, list[Decoding]] = {name: [] for name in decoders}
    for photograph in PHOTOGRAPHS[:photographs]:
        latents = contenders.latents_of(photograph, size)
        for name, decode in decoders.items():
            decodings[name].append(decoding := Decoding.of(decode, latents))
            if not decoding.picture.isfinite().all():
                raise dqc.DqcError(f"{name} decoded NaN or Inf, so its speed means nothing.")
    times = time_in_turns({name: partial(decode, latents) for name, decode in decoders.items()}, CPU, ROUNDS)
    column, rows = f"{size} px, {torch.backends.cpu.get_cpu_capability()}", {}
    for name, results in decodings.items():
        pairs = zip(results, decodings["FP32"], strict=True)
        worst = min(psnr(result.picture, reference.picture) for result, reference in pairs)
        figures = [f"{times['FP32'].seconds / times[name].seconds:.1f}×", f"{worst:.1f}".replace("inf", "∞")]
        # OpenVINO keeps its buffers between calls, so a later call seems to need none.
        if name != "OpenVINO INT8":
            figures.append(f"{results[-1].peak_bytes / 1e6:.0f}")
        rows[name] = {column: ", ".join(figures)}
    method = (
        f"`{MODEL}` on {photographs} photographs that nothing was tuned on. Cells hold the median speed of {ROUNDS} "
        "turns, the worst PSNR from FP32, and a decode's peak MB. `int8` computes in FP32; torch.compile has the "
        "fastest dtype."
    )
    return Table(method=method, subject="Decoder", rows=rows)


if __name__ == "__main__":
    run(decoder)
