import pytest

from dqc.models.structure import repeated_blocks
from tests.support.families import FAMILIES


def test_blocks_that_the_models_hint_overlooks_are_found():
    text_to_video = FAMILIES["HunyuanVideo"].build()
    image_to_video = type(text_to_video).from_config(text_to_video.config, image_condition_type="token_replace")
    assert repeated_blocks(image_to_video).keys() == repeated_blocks(text_to_video).keys()
    assert "single_transformer_blocks.1" in repeated_blocks(image_to_video)


@pytest.mark.parametrize("family", ["SDXL", "HunyuanVideo"])
def test_a_sound_hint_is_taken_as_it_is(family):
    model = FAMILIES[family].build()
    assert {type(block).__name__ for block in repeated_blocks(model).values()} <= set(model._repeated_blocks)
