"""What is on the page. Sample counts are as small as they are so that two cores write it in twenty minutes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    # What follows `python -m`.
    command: str
    # It then has the machine to itself. The others run side by side, on a thread each.
    is_timed: bool = False
    # Whether torch, oneDNN, OpenVINO and dqc are held to AVX2.
    is_avx2: bool = False

    def __str__(self) -> str:
        return f"{self.command} (AVX2)" if self.is_avx2 else self.command


FORMATS = (
    "int8",
    "ComfyUI INT8, rotated",
    "SDNQ INT8, rotated",
    "torchao INT8",
    "w4a8",
    "ComfyUI W4A8",
    "nvfp4 weight-only",
    "GGUF Q4_0",
)
# Heading -> its parts. Neighbours whose tables have the same subject make one table.
SECTIONS = {
    "Speed": [Part("benchmarks.speed", is_timed=True)],
    "Fidelity": [Part("benchmarks.few_bits formats " + " ".join(f"--only '{name}'" for name in FORMATS))],
    "Quantizing": [Part("benchmarks.loading --dual 1 --single 1 --rounds 1", is_timed=True)],
    "Folding": [Part("benchmarks.folding --timesteps 8")],
    "Step cache": [
        Part("benchmarks.caches in-diffusers"),
        Part("benchmarks.caches in-sglang"),
        Part("benchmarks.step_cache --sampler Euler --guidance 3 --count 7 --count 9 --samples 48"),
        Part("benchmarks.step_cache --model unet --sampler DDIM --count 5 --count 7 --samples 6"),
    ],
    "Tuning": [
        Part("benchmarks.tuning toy --prompts 8", is_timed=True),
        Part("benchmarks.tuning toy --prompts 8 --guidance 3 --min-psnr 38", is_timed=True),
    ],
    "Attention": [
        # Its kernel is chosen by a race.
        Part("benchmarks.attention fidelity --photographs 2", is_timed=True),
        Part("benchmarks.attention speed --tokens 4096 --tokens 20000", is_timed=True),
    ],
    "Decoder": [
        Part("benchmarks.decoder --photographs 2", is_timed=True, is_avx2=True),
        Part("benchmarks.decoder --photographs 2 --size 512", is_timed=True, is_avx2=True),
        Part("benchmarks.decoder --photographs 2", is_timed=True),
    ],
    "Compiling": [Part("benchmarks.compiling --no-whole", is_timed=True)],
}
# The page is not written without any of these.
PACKAGES = (
    "torch",
    "diffusers",
    "transformers",
    "torchao",
    "sdnq",
    "comfy-kitchen",
    "gguf",
    "cache-dit",
    "sglang",
    "openvino",
    "nncf",
)
