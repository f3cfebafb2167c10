import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dqc import DqcError, Recipe

FULL = {
    "method": "mxfp4",
    "activations": "mxfp8",
    "ignore": ["*.ff.*"],
    "overrides": {"blocks.0.*": "fp8", "blocks.1.*": {"method": "int8", "activations": "none"}},
    "components": {"text_encoder_2": "int8"},
}
YAML = """method: MXFP4   # a comment
Activations: mxfp8
ignore: "*.ff.*"
overrides:
  blocks.0.*: fp8
  blocks.1.*: {method: int8, activations: None}
components: {text_encoder_2: int8}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"), [("r.YML", YAML), ("r.yaml", f"```yaml\n{YAML}```\n"), ("r.json", json.dumps(FULL, indent="\t"))]
)
def test_files_as_people_save_them_equal_the_dict(tmp_path, encoding, name, text):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    recipe = Recipe.of(str(tmp_path / name))
    assert recipe == Recipe(**FULL) == Recipe.of(recipe.to_dict())
    assert recipe.overrides["blocks.1.*"].spec.label == "int8 weight-only"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 14))
MERGES = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))
MISTAKES = {
    MERGES: "expands to more than",
    f"method: fp8\nignore: [&a {'x' * 5000}{', *a' * 300}]": "expands to more than",
    "low_rank: " + "1:" * 100 + "1": "100 digits",
    "method: none\nstep_cache: 0,5": r"Write 0.5 for the share, or \[0,5\]",
    "method: fp8\ncomponents: {a: {method: fp8, Components: {b: fp8}}}": "components of its own",
    "method: fp8\ntuned_for: {loras: [{file: a}]}": "has no sha256",
    "methd: fp8": "Did you mean 'method'",
    "method: mxpf4": "Did you mean 'mxfp4'",
    "ignore: [a]": "has no method",
    "method: fp8\nmethod: int8": "appears twice",
    "method: fp8\nMethod: int8": "twice",
    "method: fp8\nignore:\n\t- a": "not tabs",
    "method: fp8\nignore: [*.ff.*]": "in quotes",
    "method: fp8\nignore: [1]": "ignore.0 cannot be 1",
    "method: fp8\noverrides: {a: {methd: int8}}": "no key 'methd'",
    "method: int8\ngranularity: block": "option of fp8",
    "method: fp8\nscale_rounding: floor": "MX methods",
    "method: int8\nactivations: fp8": "cannot take fp8",
    "method: int8\nrotation: 100": "a group of 4",
    "method: fp8\ndual_scale: true": "option of mxfp4",
    "method: mxfp4\nstatic_activations: yes": "needs fp8, int8 or nvfp4",
    "method: fp8\nlow_rank: -1": "low_rank cannot be -1",
    "method: fp8\nwide_steps: 2": "first: 2",
    "method: fp8\nwide_steps: {first: 99999999999}": "wide_steps cannot be",
    "method: fp8\nwide_steps: [0]\nwide_activations: mxfp8": "beside mxfp4",
    "method: none\nattention: int4": "Did you mean 'int8'",
    "method: fp8\noverrides: {a: {method: fp8, attention: int8}}": "no key 'attention'",
    "method: none\nstep_cache: 0": "step_cache cannot be 0",
    "method: none\nstep_cache: 14": "step_cache cannot be 14",
    "method: none\nstep_cache: .nan": "step_cache cannot be nan",
    "method: none\nstep_cache: true": "step_cache cannot be True",
    "method: none\nstep_cache: [0, 0.5]": "such as 0.5, or a list",
    "method: none\nstep_cache: [1, 2]": "Add 0",
    "method: fp8\ncalibration: {step: 4}": "Did you mean 'steps'",
    "method: fp8\ncalibration: {prompts: mine.txt}": "List the prompts",
    "- fp8": "not a recipe",
    "": "not a recipe",
    "method: !!python/name:os.getcwd": "not valid YAML",
    "method: " + "[" * 5000: "levels deep",
    "a: &a [*a]": "expands to more than",
    BOMB: "expands to more than",
    "#" * 300_000: "larger than the limit",
}


@pytest.mark.parametrize("text", MISTAKES, ids=MISTAKES.values())
def test_a_mistake_names_its_cause(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(DqcError, match=MISTAKES[text]):
        Recipe.of(tmp_path / "recipe.yaml")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("0.5", 0.5),
        ("12,5%", 0.125),
        ("[0,5]", (0, 5)),
        ("50%", 0.5),
        ("0, 3,1,1,-1", (0, 1, 3, -1)),
        ("[0]", (0,)),
        (1, None),
        ("none", None),
    ],
)
def test_a_step_cache_is_read_as_a_flag_or_a_file_gives_it(given, meant):
    recipe = Recipe(method="none", step_cache=given)
    assert recipe.step_cache == meant
    assert Recipe.of(recipe.to_dict()) == recipe


WORDS = st.sampled_from([*Recipe.model_fields, "fp8", "mxfp4", "none", "block", "*", "self", ""])
VALUES = st.recursive(
    WORDS | st.none() | st.integers() | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.integers(), inner, max_size=3),
)


@given(st.dictionaries(WORDS, VALUES, max_size=3))
def test_any_dict_gives_a_recipe_that_round_trips_or_a_dqc_error(fields):
    try:
        recipe = Recipe.of({"method": "fp8", **fields})
    except DqcError:
        return
    assert Recipe.of(recipe.to_dict()) == recipe
