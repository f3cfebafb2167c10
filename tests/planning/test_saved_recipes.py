import pytest

from dqc import DqcError, Recipe

RECIPE = Recipe.of(
    {
        "method": "int8",
        "ignore": ["*.ff.*", "no"],
        "overrides": {"*.to_v": "fp8", "*.to_q": {"method": "mxfp4", "gptq": True}},
        "step_cache": 0.5,
        "calibration": {"prompts": ["on", "1:30", "a --- b\n# ü"], "arguments": {"eta": 1e-5}},
    }
)


@pytest.mark.parametrize("name", ["a.yaml", "a.YML", "a.json"])
def test_a_saved_recipe_reads_back_the_same(name, tmp_path):
    RECIPE.save(tmp_path / name, comment="Two\nlines")
    assert Recipe.of(tmp_path / name) == RECIPE


def test_yaml_has_the_comment_first_and_an_override_a_line(tmp_path):
    RECIPE.save(tmp_path / "a.yaml", comment="Tuned.")
    lines = (tmp_path / "a.yaml").read_text(encoding="utf-8").splitlines()
    assert lines[:2] == ["# Tuned.", "method: int8"]
    assert lines[-3:] == ["overrides:", "  '*.to_v': fp8", "  '*.to_q': {method: mxfp4, gptq: true}"]


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(DqcError, match="no name for a recipe"):
        RECIPE.save(tmp_path / "a.txt")
