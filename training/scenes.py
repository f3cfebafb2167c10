"""Seeded, captioned scenes: one coloured, textured shape on a ground."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.float64]

COLORS = {
    "red": (0.92, 0.12, 0.12),
    "green": (0.10, 0.85, 0.20),
    "blue": (0.12, 0.25, 0.95),
    "yellow": (0.98, 0.90, 0.10),
    "purple": (0.72, 0.15, 0.88),
    "cyan": (0.10, 0.88, 0.92),
}
TEXTURES = ("plain", "striped", "dotted", "checkered")
SHAPES = ("circle", "square", "triangle", "cross")
# (x, y) as fractions of the picture.
POSITIONS = {
    "top left": (0.28, 0.28),
    "top right": (0.72, 0.28),
    "center": (0.50, 0.50),
    "bottom left": (0.28, 0.72),
    "bottom right": (0.72, 0.72),
}
# Two muted tones each, so that the shape is the only saturated thing in a picture.
GROUNDS = {
    "sand": ((0.84, 0.77, 0.62), (0.70, 0.62, 0.48)),
    "grass": ((0.36, 0.46, 0.32), (0.22, 0.32, 0.22)),
    "sky": ((0.58, 0.68, 0.80), (0.88, 0.90, 0.93)),
    "night": ((0.04, 0.04, 0.10), (0.18, 0.17, 0.28)),
    "wood": ((0.50, 0.39, 0.30), (0.34, 0.26, 0.20)),
}
SUPERSAMPLING = 2
TEXTURE_PERIOD = 8


@dataclass(frozen=True)
class Scene:
    color: str
    texture: str
    shape: str
    position: str
    ground: str

    @classmethod
    def random(cls, rng: np.random.Generator) -> Scene:
        choices = (COLORS, TEXTURES, SHAPES, POSITIONS, GROUNDS)
        return cls(*(str(rng.choice(list(options))) for options in choices))

    @property
    def caption(self) -> str:
        return f"a {self.color} {self.texture} {self.shape} at the {self.position} on {self.ground}"

    def draw(self, rng: np.random.Generator, size: int = 64) -> NDArray[np.float32]:
        """Return a [size, size, 3] picture in 0..1. What the caption leaves open comes from `rng`."""
        y, x = (np.mgrid[: size * SUPERSAMPLING, : size * SUPERSAMPLING] + 0.5) / SUPERSAMPLING
        center_x, center_y = (np.array(POSITIONS[self.position]) + rng.uniform(-0.05, 0.05, 2)) * size
        radius = rng.uniform(0.19, 0.25) * size
        inside = _outline(self.shape, (x - center_x) / radius, (y - center_y) / radius)
        color = np.array(COLORS[self.color]) * rng.uniform(0.9, 1.0)
        fill = color * np.where(_pattern(self.texture, x, y), 0.5, 1.0)[..., None]
        picture = np.where(inside[..., None], fill, _ground(self.ground, x / size, y / size, rng))
        smoothed = picture.reshape(size, SUPERSAMPLING, size, SUPERSAMPLING, 3).mean((1, 3))
        return np.asarray(smoothed.clip(0, 1), dtype=np.float32)


def _outline(shape: str, x: Pixels, y: Pixels) -> NDArray[np.bool_]:
    far, near = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    return {
        "circle": x**2 + y**2 < 1,
        "square": far < 0.88,
        "triangle": (y < 0.9) & (abs(x) < (y + 1) * 0.56),
        "cross": (far < 1) & (near < 0.38),
    }[shape]


def _pattern(texture: str, x: Pixels, y: Pixels) -> NDArray[np.bool_]:
    u, v = x / TEXTURE_PERIOD % 1, y / TEXTURE_PERIOD % 1
    return {
        "plain": u < 0,
        "striped": v < 0.5,
        "dotted": (u - 0.5) ** 2 + (v - 0.5) ** 2 < 0.07,
        "checkered": (u < 0.5) ^ (v < 0.5),
    }[texture]


def _ground(ground: str, x: Pixels, y: Pixels, rng: np.random.Generator) -> Pixels:
    phase, tilt = rng.uniform(0, 2 * np.pi), rng.uniform(-0.5, 0.5)
    blend = {
        "sand": 0.5 + 0.5 * np.sin(12 * (y + tilt * x) + phase),
        "grass": y + 0.25 * np.sin(9 * x + phase),
        "sky": y + tilt * (x - 0.5),
        "night": np.exp(-4 * ((x - 0.5 - tilt) ** 2 + (y - 1) ** 2)),
        "wood": 0.5 + 0.5 * np.sin(25 * x + phase),
    }[ground].clip(0, 1)[..., None]
    first, second = np.array(GROUNDS[ground]) + rng.uniform(-0.04, 0.04)
    return np.asarray(first * (1 - blend) + second * blend)
