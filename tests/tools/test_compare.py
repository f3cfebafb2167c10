import gc
import json
import shutil
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import dqc
from dqc.generation.generator import Generator
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX, TOY_PROMPTS
from dqc.tools.report import wording
from dqc.tools.report.schema import Report
from dqc.tools.runs import models as runnable
from dqc.tools.runs import store
from tests.support import pipelines
from tests.support.models import QUICK, toy

pytestmark = pytest.mark.usefixtures("with_lpips")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("compare")


@pytest.fixture(scope="module")
def report(folder, alexnet):
    quantize_files(TOY_FLUX / "transformer", dqc.Recipe.of("int8"), folder / "checkpoint")
    named = ["none", "int8", folder / "checkpoint", "mxfp4"]
    options = {"steps": 4, "arguments": TOY_ARGUMENTS, "probes": 2, "lpips_weights": alexnet, "min_psnr": 42}
    return dqc.compare(TOY_FLUX, named, TOY_PROMPTS[:6], out=folder / "report", **options)


@pytest.fixture
def generated(monkeypatch):
    """The samples that are really generated, warm-ups aside."""
    samples, generate = [], Generator.generate
    monkeypatch.setattr(Generator, "warm_up", lambda *arguments: None)
    monkeypatch.setattr(Generator, "generate", lambda *args: samples.append(args[1]) or generate(*args))
    return samples


def scores(candidate):
    return [(sample.lpips, sample.ssim, sample.psnr) for sample in candidate.samples]


def test_none_scores_exactly_zero_and_a_checkpoint_as_its_method(report):
    none, int8, checkpoint, _ = report.candidates
    assert set(scores(none)) == {(0, 1, 100)}
    assert scores(checkpoint) == scores(int8)


def test_scores_sizes_gates_and_verdicts_order_the_methods(report):
    none, int8, _, mxfp4 = report.candidates
    itself, other_seed = report.reference.against_itself, report.reference.against_other_seed
    assert 0 == itself.lpips.max < int8.lpips.mean < mxfp4.lpips.mean < other_seed.lpips.mean
    assert report.reference.weight_bytes == none.weight_bytes > int8.weight_bytes > mxfp4.weight_bytes
    assert (int8.passed, mxfp4.passed, report.passed) == (True, False, False)
    winners = {(duel.first, duel.second): duel.winner for duel in report.duels}
    assert (winners["int8", "mxfp4"], winners["int8", report.candidates[2].name]) == ("int8", None)
    assert any(note.startswith("mxfp4: emulated on this device") for note in report.notes)


def test_scores_are_scikit_images_on_the_saved_pictures(report, folder):
    sample = report.candidates[-1].samples[2]
    a, b = (np.asarray(Image.open(folder / "report" / path)) for path in (sample.reference_image, sample.image))
    assert sample.ssim == structural_similarity(a, b, channel_axis=-1)
    assert sample.psnr == peak_signal_noise_ratio(a, b)


def test_errors_add_up_only_when_running_freely(report):
    trajectory = report.candidates[-1].trajectory
    free, forced = ([step.relative_l2 for step in steps] for steps in (trajectory.free_running, trajectory.forced))
    assert len(free) == len(forced) == 4
    assert free[0] == forced[0] > 0
    assert free[-1] > forced[-1]


def test_the_json_is_strict_and_opens_again(report, folder):
    document = json.loads((folder / "report" / "report.json").read_text(), parse_constant=lambda name: 1 / 0)
    assert (document["schema"], document["passed"]) == (1, False)
    assert {"name", "weight_bytes", "speedup", "passed", "lpips", "ssim", "psnr"} <= document["candidates"][0].keys()
    assert Report.load(folder / "report") == report
    assert {path.name for path in (folder / "report").iterdir()} == {
        "images",
        "report.html",
        "report.json",
        "report.md",
    }


def test_the_layer_ranking_finds_the_one_coarse_layer():
    recipe = {"method": "int8", "overrides": {"transformer_blocks.1.ff.net.2": "mxfp4"}}
    layers = dqc.compare(TOY_FLUX, [recipe], TOY_PROMPTS[:1], **QUICK).candidates[0].layers
    assert (len(layers), layers[0].name) == (52, "transformer.transformer_blocks.1.ff.net.2")


@pytest.mark.slow
def test_the_reference_is_reused_until_something_that_affects_it_changes(tmp_path, generated):
    source = shutil.copytree(TOY_FLUX, tmp_path / "model")

    def count(prompt="a", **changes):
        generated.clear()
        dqc.compare(source, "none", [prompt], probes=0, **QUICK | changes)
        return len(generated) - 1

    assert [count(), count()] == [1, 0]
    wider = TOY_ARGUMENTS | {"width": 72}
    assert [count("b"), count(steps=1), count(dtype="float32"), count(arguments=wider), count(cache=False)] == [1] * 5
    for file in (source / "vae" / "diffusion_pytorch_model.safetensors", source / "tokenizer" / "tokenizer.json"):
        file.write_bytes(file.read_bytes())
        assert count() == 1


@pytest.mark.slow
def test_an_interrupted_run_resumes_and_keeps_the_earlier_report(tmp_path, generated, monkeypatch):
    def run():
        return dqc.compare(TOY_FLUX, "fp8", TOY_PROMPTS[:3], out=tmp_path, probes=0, cache=False, **QUICK)

    expected, earlier, write = run(), (tmp_path / "report.json").read_text(), store.Record.write

    def interrupt(*arguments):
        if len(generated) == 5:
            raise KeyboardInterrupt
        write(*arguments)

    generated.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(store.Record, "write", interrupt)
        run()
    assert (tmp_path / "report.json").read_text() == earlier
    generated.clear()
    assert scores(run().candidates[0]) == scores(expected.candidates[0])
    assert [sample.index for sample in generated] == [1, 2]


@pytest.mark.slow
def test_one_model_and_no_pictures_stay_in_memory(monkeypatch):
    models, pictures, load, output = [], [], runnable.load_into_memory, store.Record.output

    def loading(*arguments, **options):
        assert not any(model() for model in models)
        pipe = load(*arguments, **options)
        models.append(weakref.ref(pipe.transformer))
        return pipe

    def reading(record):
        assert sum(picture() is not None for picture in pictures) <= 3
        pictures.append(weakref.ref((result := output(record)).frames))
        return result

    monkeypatch.setattr(runnable, "load_into_memory", loading)
    monkeypatch.setattr(store.Record, "output", reading)
    gc.collect()
    dqc.compare(TOY_FLUX, ["int8", "none"], TOY_PROMPTS[:4], probes=0, cache=False, **QUICK)
    assert len(models) == 3
    assert len(pictures) > 10


@pytest.mark.parametrize("fault", ["NaN or Inf", "blank"])
@pytest.mark.slow
def test_a_broken_output_fails_and_shows_no_speedup(tmp_path, fault):
    pipe = toy("int8")
    if fault == "blank":
        pipe.vae.decoder.conv_out.weight.zero_()
    else:
        pipe.transformer.proj_out.weight.fill_(3e38)
    dqc.save(pipe, tmp_path / "broken")
    report = dqc.compare(TOY_FLUX, tmp_path / "broken", TOY_PROMPTS[:1], out=tmp_path / "report", **QUICK)
    candidate = report.candidates[0]
    assert (report.passed, candidate.speedup, candidate.failures) == (False, None, [f"1 of 1 outputs: {fault}"])
    assert not dqc.compare(tmp_path / "broken", "none", TOY_PROMPTS[:1], probes=0, **QUICK).passed


def test_without_a_backbone_the_other_scores_come_and_an_lpips_gate_is_refused(without_lpips, monkeypatch, generated):
    monkeypatch.delenv("DQC_LPIPS_WEIGHTS")
    with pytest.raises(dqc.DqcError, match=r"cannot be checked.*--lpips-weights"):
        dqc.compare(TOY_FLUX, "int8", max_lpips=0.1)
    assert not generated
    report = dqc.compare(TOY_FLUX, "int8", TOY_PROMPTS[:1], probes=0, **QUICK)
    assert report.candidates[0].lpips is None
    assert report.candidates[0].ssim.mean > 0.9
    assert "--lpips-weights" in report.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidates": ["int8", "fp9"]}, "Did you mean 'fp8'"),
        ({"candidates": [{"method": "fp8", "ignore": "nothing"}]}, "matches no layer"),
        ({"scheduler": "DDIMSchedular"}, "Did you mean 'DDIMScheduler'"),
        ({"arguments": {"guidance": 3}}, "Did you mean 'guidance_scale'"),
        ({"lpips_network": "VGG-16"}, "holds alex, not vgg"),
        ({"prompts": [{"prompt": "a", "image": "a.png"}]}, "takes no argument 'image'"),
        ({"seeds": 0}, "at least 1"),
        ({"max_lpips": float("nan")}, "must be between"),
        ({"out": TOY_FLUX / "report"}, "overlaps"),
    ],
)
def test_mistakes_are_found_before_anything_is_generated(generated, options, message):
    with pytest.raises(dqc.DqcError, match=message):
        dqc.compare(TOY_FLUX, **{"candidates": "int8"} | options)
    assert not generated


KINDS = {
    "unconditional": {"seeds": 2, "scheduler": "DDIMScheduler"},
    "class_conditional": {"prompts": ["Carp", "0"]},
    "image_to_image": {
        "prompts": TOY_PROMPTS[:2],
        "arguments": TOY_ARGUMENTS | {"image": Image.radial_gradient("L").convert("RGB"), "strength": 0.7},
    },
    "modular": {"prompts": TOY_PROMPTS[:2], "arguments": TOY_ARGUMENTS},
    "video_with_sound": {
        "prompts": TOY_PROMPTS[:2],
        "arguments": {"height": 32, "width": 32, "num_frames": 5, "max_sequence_length": 16},
    },
    "video": {
        "prompts": TOY_PROMPTS[:2],
        "arguments": {"height": 16, "width": 16, "num_frames": 5, "max_sequence_length": 16},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_pipeline(kind, tmp_path):
    report = dqc.compare(getattr(pipelines, kind)(), ["none", "mxfp4"], steps=3, probes=1, out=tmp_path, **KINDS[kind])
    none, mxfp4 = report.candidates
    assert report.passed
    assert len(none.samples) == 2
    assert none.lpips.max == 0 < mxfp4.lpips.min
    assert mxfp4.trajectory.forced[-1].relative_l2 > 0
    assert mxfp4.layers
    assert len(mxfp4.samples[0].frames) == (5 if "video" in kind else 0)
    if "sound" in kind:
        assert none.sound_db.max == 0 < mxfp4.sound_db.min
        assert report.reference.against_itself.sound_db.max == 0 < report.reference.against_other_seed.sound_db.min
    if "video" in kind:
        assert none.flicker.max == 0 < mxfp4.flicker.min


def test_folders_of_pictures_score_as_the_run_that_made_them(report, folder):
    mxfp4 = report.candidates[-1]
    ours, theirs = (folder / "report" / path for path in (mxfp4.samples[0].reference_image, mxfp4.samples[0].image))
    assert scores(dqc.compare_folders(ours.parent, theirs.parent).candidates[0]) == scores(mxfp4)


def test_a_report_holds_no_local_path(report, folder):
    for page in (folder / "report").glob("report.*"):
        assert [str(path) in page.read_text() for path in (folder, TOY_FLUX.parents[2])] == [False, False]


def test_the_headline_names_the_fastest_that_passes_and_the_gate(report):
    timed = report.model_copy(deep=True)
    for candidate, speedup in zip(timed.candidates, (1.0, 1.6, 1.5, 3.0), strict=True):
        candidate.speedup, candidate.speedup_over_compiled = speedup, speedup / 1.25
    assert "; int8 is the fastest that passed (PSNR ≥ 42 dB), with" in wording.verdict(timed)
    assert wording.summary_table(timed).rows[1][-2:] == ["1.60×", "1.25 × 1.28"]


def test_a_gate_that_another_seed_would_pass_gets_a_warning(report):
    assert report.warnings == []
    loose = dqc.compare(TOY_FLUX, "none", TOY_PROMPTS[:1], min_psnr=1, max_lpips=1e-4, **QUICK)
    assert [warning.split(" is so loose")[0] for warning in loose.warnings] == ["--min-psnr 1"]


def test_a_compiled_run_that_ran_eagerly_says_so():
    with torch.compiler.set_stance("force_eager"):
        report = dqc.compare(TOY_FLUX, "int8", TOY_PROMPTS[:1], compile=True, probes=0, cache=False, **QUICK)
    assert sum("ran eagerly" in note for note in report.notes) == 2
