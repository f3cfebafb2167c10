import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import sentencepiece

import dqc
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from tests.support.cli import python

BARE_DEMO = """
import os, sys
sys.path.insert(0, sys.argv[1])
os.chdir(sys.argv[2])
sys.modules.update(triton=None, vllm=None)
import dqc
assert dqc.__file__.startswith(sys.argv[1])
from dqc.cli.main import app
from dqc.cli.session import session
with session(as_json=False, debug=False):  # The command imports it so, which quiets the libraries.
    from dqc.tools import demo
demo.BLOCK_ROUNDS = 1
demo.TOY_PROMPTS = demo.TOY_PROMPTS[: int(sys.argv[3])]
app(["demo"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [1, pytest.param(8, marks=pytest.mark.sweep)])
def test_the_wheel_runs_the_demo_with_no_triton_vllm_or_compiler(tmp_path, prompts):
    checkout = Path(dqc.__file__).parents[1]
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=checkout, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    sources = {p.relative_to(checkout) for p in (checkout / "dqc").rglob("*") if p.is_file() and p.suffix != ".pyc"}
    assert Path("dqc/py.typed") in sources
    assert [path for path in sources if not (tmp_path / "site" / path).exists()] == []
    result = python(
        "-c", BARE_DEMO, tmp_path / "site", tmp_path, prompts, CXX="no-such-compiler", DQC_CACHE=str(tmp_path / "cache")
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert "Install g++" in result.stdout
    assert [line for line in result.stderr.splitlines() if not line.startswith("Warning: There is no LPIPS")] == []
    assert dqc.Report.load(tmp_path / "out/demo/report").candidates[0].psnr.mean > 40


def test_a_tokenizer_that_is_stored_as_spiece_model_alone_opens(tmp_path):
    folder = shutil.copytree(TOY_FLUX, tmp_path / "toy", ignore=shutil.ignore_patterns("tokenizer_2"))
    (folder / "tokenizer_2").mkdir()
    marks = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    stem = folder / "tokenizer_2" / "spiece"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TOY_PROMPTS), model_prefix=stem, vocab_size=40, minloglevel=2, **marks
    )
    expected = sentencepiece.SentencePieceProcessor(model_file=f"{stem}.model").encode("a red circle")
    assert dqc.load(folder).tokenizer_2("a red circle").input_ids == [*expected, marks["eos_id"]]
