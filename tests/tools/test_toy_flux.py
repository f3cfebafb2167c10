import itertools

import numpy as np
import pytest

from dqc.tools.demo import TOY_FLUX, TOY_STEPS
from tests.support.models import paint, toy
from training.scenes import COLORS, GROUNDS, POSITIONS, SHAPES, TEXTURES, Scene


def color_and_position(picture):
    """The shape is the only saturated thing in a scene."""
    rows, columns = np.nonzero(np.ptp(picture, axis=-1) > 0.5)
    tint, center = picture[rows, columns].mean(0), np.array([columns.mean(), rows.mean()]) / len(picture)
    color = min(COLORS, key=lambda name: np.linalg.norm(tint / tint.max() - np.divide(COLORS[name], max(COLORS[name]))))
    return color, min(POSITIONS, key=lambda name: np.linalg.norm(center - POSITIONS[name]))


@pytest.mark.parametrize("recipe", [None, pytest.param("mxfp4", marks=pytest.mark.slow)])
def test_pictures_follow_the_prompt_in_color_and_position(recipe):
    rng = np.random.default_rng(5)
    scenes = [
        Scene(color, rng.choice(TEXTURES), rng.choice(SHAPES), position, rng.choice(list(GROUNDS)))
        for color, position in itertools.product(COLORS, POSITIONS)
    ]
    pictures = paint(toy(recipe, dtype="float32"), [scene.caption for scene in scenes], TOY_STEPS).permute(0, 2, 3, 1)
    assert [color_and_position(picture) for picture in pictures.numpy()] == [(s.color, s.position) for s in scenes]


def test_it_is_small():
    assert sum(path.stat().st_size for path in TOY_FLUX.rglob("*")) < 15e6
