import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dqc import DqcError
from dqc.generation.prompts import Prompt, prompts_of, read_prompts

PROMPTS = ["a cat, asleep", 'the sign "café; bar"']
QUOTED = ['"a cat, asleep"', '"the sign ""café; bar"""']
FILES = {
    "plain.txt": "\n{}\n  \n{}  \n".format(*PROMPTS),
    "headed.TXT": "Prompt\n{}\n{}".format(*PROMPTS),
    "drawbench.csv": "Prompts,Category\n{},Colors\n,\n{},Text\n".format(*QUOTED),
    "semicolons.csv": f"id; PROMPT \n1;{PROMPTS[0]}\n\n2;{QUOTED[1]}\n",
    "titled.csv": "Prompts,,\nfrom March,,\n\nid,Prompt,seed\n1,{},3\n2,{},4\n".format(*QUOTED),
    "titled-semicolons.csv": "Prompts\nid;Prompt\n1;{}\n2;{}\n".format(*QUOTED),
    "declared.csv": "sep=;\nprompt;n\n{};1\n{};2\n".format(*QUOTED),
    "one-column.csv": "prompt\n{}\n{}\n".format(*PROMPTS),
    "negative.csv": "negative_prompt,prompt\nblur,{}\nblur,{}\n".format(*QUOTED),
    "parti.tsv": "Prompt\tCategory\tChallenge\tNote\n{}\tAnimals\tBasic\t\n{}\tSigns\tWriting\t\n".format(*PROMPTS),
    "captions.csv": "My set,\nid,caption\n1,{},\n2,{},\n".format(*QUOTED),
    "fenced.txt": "\n```text\n{}\n---\n{}\n```\n".format(*PROMPTS),
    "fenced.json": f"```json\n{json.dumps(PROMPTS)}\n```",
    "total.csv": "prompt,votes\n{},3\n{},4\nTotal,7\n".format(*QUOTED),
    "counted.csv": "id,prompt\n1,{}\n2,{}\nGrand Total:,2\n".format(*QUOTED),
    "list.json": json.dumps(PROMPTS),
    "records.json": json.dumps({"Prompts": [{"Prompt": prompt, "seed": 1} for prompt in PROMPTS]}, indent=2),
    "lines.jsonl": "\n\n".join(json.dumps({"caption": prompt}, ensure_ascii=False) for prompt in PROMPTS),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r"), ("cp1252", "\r\n")],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", newline).encode(encoding))
    assert read_prompts(tmp_path / name) == PROMPTS


def test_a_tab_separated_prompt_may_start_with_a_bare_quote(tmp_path):
    (tmp_path / "a.tsv").write_text('Prompt\tNote\n"OPEN" in neon\t\nb\t\n')
    assert read_prompts(tmp_path / "a.tsv") == ['"OPEN" in neon', "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"a cat,animals\n", "no column is called"),
        ("a.csv", b"prompt,kind\na cat, asleep,animals\n", "line 2 has more cells"),
        ("a.csv", b'prompt,kind\n"a cat,animals\nb,c\n', "unbalanced quotes"),
        ("a.csv", b"a cat,animals\na sign,text\na dog,animals\n", "header or a cell"),
        ("a.csv", b"a neon sign,text\na sleeping cat,animals\n", "header or a cell"),
        ("a.csv", b"a cat\ntext\na dog\n", "header or a cell"),
        ("a.csv", b"prompt,kind\na dog,animals\na cat, asleep,\n", "line 3 has more cells"),
        ("a.csv", b"prompt,,\na cat, asleep,\n", "line 2 has more cells"),
        ("a.csv", b"prompt,seed\na cat, asleep\n", "seed of line 2"),
        ("a.csv", b"prompt;seed\na cat;1.234\n", "seed of line 2"),
        ("a.csv", b"prompt,Prompt\na,b\n", "two columns"),
        ("a.txt", b"fine\ncaf\x81\n", "Save it as UTF-8"),
        ("a.txt", "рыжая лиса спит".encode("cp1251"), "Save it as UTF-8"),
        ("a.txt", b"Here you are:\n```\na cat\n```\n", "line 2 is a Markdown fence"),
        ("a.csv", b"prompt,n\na,1\nSubtotal,1\nb,2\n", "line 3 could be a prompt or"),
        ("a.txt", b"\n \n", "no prompts"),
        ("a.json", b'["a", 3]', "item 2 is not text"),
        ("a.jsonl", b'"a"\n{oops', "line 2"),
        ("a.xlsx", b"PK", "Save it as"),
        pytest.param("a.txt", b"a\n" * 100_001, "the limit", id="too many"),
    ],
)
def test_an_ambiguous_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DqcError, match=message):
        read_prompts(tmp_path / name)


def test_a_row_brings_its_seed_negative_prompt_and_pictures_and_other_columns_are_named(tmp_path, caplog):
    (tmp_path / "a.csv").write_text(
        "Prompt;Negative Prompt;Seed;image;Image 2;Mood\na;blur;7.0;x.png;y.png;sad\nb;;;z.png;;\n"
    )
    assert prompts_of(tmp_path / "a.csv") == [
        Prompt("a", 7, {"negative_prompt": "blur", "image": [tmp_path / "x.png", tmp_path / "y.png"]}),
        Prompt("b", None, {"image": tmp_path / "z.png"}),
    ]
    assert "does not use: mood." in caplog.text


def test_keys_beside_the_list_reach_every_prompt_in_linear_memory(tmp_path):
    notes = {f"n{number}": 1 for number in range(1000)}
    (tmp_path / "a.json").write_text(json.dumps({"prompts": ["a"] * 1000, "seed": 7, **notes}))
    tracemalloc.start()
    prompts, peak = prompts_of(tmp_path / "a.json"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert prompts == [Prompt("a", 7)] * 1000
    assert peak < 20e6  # The read buffer has 16 MB.


def test_a_files_name_is_never_the_prompt(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "p.txt").write_text("a cat")
    assert prompts_of("~/p.txt") == prompts_of("a cat") == [Prompt("a cat")]
    for name in ("promts.csv", "my prompts.TXT", "~/prompts", "prompts.xlsx"):
        with pytest.raises(DqcError, match=r"Cannot read|not a kind of prompt file"):
            prompts_of(name)


FRAGMENTS = st.lists(st.sampled_from(["prompt", "a", "sep=", *',;\t"\n[]{}:1\0']), max_size=20).map("".join)


@given(st.sampled_from(["txt", "csv", "tsv", "json", "jsonl"]), FRAGMENTS.map(str.encode) | st.binary(max_size=20))
def test_any_file_gives_prompts_or_a_dqc_error(tmp_path, suffix, content):
    (tmp_path / f"a.{suffix}").write_bytes(content)
    try:
        prompts = read_prompts(tmp_path / f"a.{suffix}")
    except DqcError:
        return
    assert prompts
    assert all(prompt == prompt.strip() != "" for prompt in prompts)
