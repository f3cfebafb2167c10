"""What is published or logged holds no local path, prompt or secret."""

import pytest
import typer

from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.model_card import model_card
from dqc.cli.session import session
from dqc.errors import DqcError
from dqc.io.public import public_config, public_text
from dqc.tools.runs.command import without_local_path

WORDS = {
    "-o/home/alice/report": "-oreport",
    "--out=/home/alice/my report": "--out=my report",
    "--arg=image=/home/alice/a.png": "--arg=image=a.png",
    'image=["/home/alice/a.png", {"mask": "~/b.png"}]': 'image=["a.png", {"mask": "b.png"}]',
    "../../alice/style.safetensors:0.8": "style.safetensors:0.8",
    "/cache/models--owner--name/snapshots/abc": "owner/name",
    "image=https://host/a.png?signature=secret": "image=https://...",
    **{word: word for word in ("owner/name", "out/report", "-o", "-1", "", "sigmas=[1.0,0.5]", "a cat\nand/or a dog")},
}


@pytest.mark.parametrize("word", WORDS)
def test_a_commands_words(word):
    assert without_local_path(word) == WORDS[word]


def test_a_config_loses_its_paths_and_a_tokenizer_keeps_its_tokens():
    kept = {"tokens": [{"content": "/a/b"}], "vocab_file": None, "width": 3}
    noted = {"name_or_path": "owner/name", "merges_file": "C:\\Users\\alice\\merges.txt"}
    config = kept | noted | {"parts": [noted], "encoder": "/home/alice/t5"}
    assert public_config(config) == kept | {"parts": [{}], "encoder": "t5"}


def test_a_note_that_quotes_an_error():
    note = "Block did not compile (cannot open '/home/alice/x.cpp'); 3 GB/s in out/a/b, see https://host/a/b."
    assert public_text(note) == note.replace("/home/alice/", "")


def test_no_exit_of_a_provenance_has_calibrations_prompts_or_pictures():
    arguments = {"image": "/home/alice/secret.png", "negative_prompt": "secret", "height": 64}
    recipe = {
        "method": "int8",
        "gptq": True,
        "calibration": {"prompts": ["secret"], "steps": 2, "arguments": arguments},
    }
    provenance = Provenance().model_copy(update={"recipe": recipe})
    assert provenance.model_dump()["recipe"] == recipe | {"calibration": {"steps": 2, "arguments": {"height": 64}}}
    assert "secret" not in provenance.model_dump_json() + model_card(provenance)


@pytest.mark.parametrize("debug", [False, True])
def test_an_error_on_the_command_line_hides_a_urls_login(debug, capsys):
    url = "s3://key:secret/x@bucket/model"
    with pytest.raises(typer.Exit), session(as_json=False, debug=debug):
        raise DqcError(f"{url} is not a folder.")
    printed = capsys.readouterr().err
    assert "s3://... is not a folder." in printed
    assert "secret" not in printed
