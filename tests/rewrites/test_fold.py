"""What is folded, how closely, and that every way of loading and saving gives the same model."""

import json

import diffusers
import pytest
import torch
from torch.nn import functional as F

import dqc
from dqc.layers.folded import folded_layers
from dqc.loading.file_to_file import quantize_files
from dqc.rewrites.fold.basis import fit_basis, fit_leading_basis, worst_errors
from dqc.tools.fit.footprint import Sizer
from tests.support.cli import dqc_command
from tests.support.folding import FOLDING, foldable, foldable_unet, folded_rows, run
from tests.support.models import relative_error
from tests.support.tiers import slow_but

H3, QWEN = "MiniMax-H3", "Qwen-Image"
UNFOLDED = {"method": "int8", "fold_modulation": False}


@pytest.fixture(scope="module")
def h3_folder(tmp_path_factory):
    foldable(H3).save_pretrained(folder := tmp_path_factory.mktemp("h3"))
    return folder


def test_the_errors_of_a_basis_are_those_of_projecting():
    generator = torch.Generator().manual_seed(0)
    points, others = (torch.randn(count, 12, generator=generator) for count in (8, 5))
    basis = fit_basis(points)
    errors = [
        ((others - others @ basis[:, :r] @ basis[:, :r].T).norm(dim=1) / others.norm(dim=1)).max() for r in range(9)
    ]
    torch.testing.assert_close(worst_errors(basis, others), torch.stack(errors))
    assert worst_errors(basis, points)[-1] < 1e-6


@pytest.mark.parametrize("rank", [40, 300])
def test_a_basis_fitted_in_batches_is_as_close_as_one_fitted_to_all_points_at_once(rank):
    generator = torch.Generator().manual_seed(0)
    waves = (torch.linspace(0, 60, 601)[:, None] * torch.rand(32, generator=generator)).sin()
    points = F.silu(waves @ torch.randn(32, 200, generator=generator) / 4)
    fitted, unseen = points[0::2], points[1::2]
    basis = fit_leading_basis(lambda: fitted.split(64), fitted.shape, rank)
    torch.testing.assert_close(basis.T @ basis, torch.eye(basis.shape[1]), atol=1e-5, rtol=0)
    errors, expected = (worst_errors(columns, unseen)[: rank + 1] for columns in (basis, fit_basis(fitted)))
    torch.testing.assert_close(errors, expected, rtol=0.02, atol=1e-5)


@pytest.mark.parametrize("name", slow_but([H3], FOLDING))
def test_it_is_smaller_and_no_further_off_than_quantized_modulation(name):
    original, folded, unfolded = (foldable(name) for _ in range(3))
    plan = dqc.quantize(folded, "int8")
    assert plan.bytes < dqc.quantize(unfolded, UNFOLDED).bytes
    assert plan.source_bytes == dqc.plan_of(original).bytes
    assert len(folded_rows(plan)) == (2 if name == H3 else 4)
    expected = run(name, original)
    assert relative_error(run(name, folded), expected) < 10 ** (0.5 / 20) * relative_error(
        run(name, unfolded), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDING)
def test_nor_in_bf16_over_many_timesteps(name, tmp_path):
    (original := foldable(name)).save_pretrained(tmp_path)
    count, last = len(FOLDING[name].inputs()["timestep"]), 1000 if name == "HunyuanVideo 1.5" else 1
    times = (last * torch.rand(40, count, generator=torch.Generator().manual_seed(0))).bfloat16().float()
    models = original, *(dqc.load(tmp_path, recipe, dtype="bfloat16") for recipe in ("int8", UNFOLDED))
    expected, folded, unfolded = (
        torch.stack([run(name, model, timestep=t).float() for t in times]) for model in models
    )
    assert relative_error(folded, expected) < 10 ** (0.5 / 20) * relative_error(unfolded, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_at_every_timestep_it_is_as_close_as_the_plan_says_and_closer_than_int8(h3_folder, dtype):
    times = torch.cat([torch.tensor([0, 1]), torch.rand(500, generator=torch.Generator().manual_seed(0))])
    models = [dqc.load(h3_folder, recipe, dtype=dtype) for recipe in ("none", "int8", UNFOLDED)]
    original, *others = (model.transformer_blocks[1].adaln_proj.linear.requires_grad_(False) for model in models)
    inputs = F.silu(models[1].time_embedder(models[1].time_proj(times))).to(dtype)
    exact = F.linear(inputs.float(), original.weight.float())
    folded, quantized = (
        float(((layer(inputs).float() - layer.bias - exact).norm(dim=1) / exact.norm(dim=1)).max()) for layer in others
    )
    stated = int(folded_rows(dqc.plan_of(models[1]))[0].why.split(", ")[1].split()[0])
    assert folded < quantized
    assert folded < 10 ** ((6 - stated) / 20) + torch.finfo(dtype).eps


def test_files_live_models_checkpoints_and_the_cache_agree(h3_folder, tmp_path):
    live = foldable(H3)
    plan = dqc.quantize(live, "int8")
    dqc.save(live, tmp_path / "saved")
    written = quantize_files(h3_folder, dqc.Recipe.of("int8"), tmp_path / "written", device="cpu")
    assert (written.bytes, folded_rows(written)) == (plan.bytes, folded_rows(plan))
    loaded = [dqc.load(h3_folder, "int8", cache=tmp_path / "cache") for _ in range(2)]
    for model in (*loaded, dqc.load(tmp_path / "saved"), dqc.load(tmp_path / "written")):
        assert torch.equal(run(H3, model), run(H3, live))
        assert folded_rows(dqc.plan_of(model)) == folded_rows(plan)
    assert not folded_layers(dqc.load(h3_folder, UNFOLDED, cache=tmp_path / "cache"))


def test_a_model_with_only_folded_layers_is_saved_too(h3_folder, tmp_path):
    model = dqc.load(h3_folder, {"method": "int8", "include": "*adaln_proj*"})
    assert {row.method for row in dqc.plan_of(model)} == {"none", "folded"}
    model.save_pretrained(tmp_path)
    assert torch.equal(run(H3, dqc.load(tmp_path)), run(H3, model))


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({"method": "none"}, 0),
        ({"fold_modulation": False}, 0),
        ({"ignore": "transformer_blocks.0.*"}, 1),
        ({"overrides": {"transformer_blocks.0.*": "fp8"}}, 1),
        ({"include": ["*adaln_proj*", "time_embedder.linear_2"]}, 0),
    ],
)
def test_only_what_the_method_would_quantize_is_folded(keys, count):
    assert len(folded_rows(dqc.quantize(foldable(H3), {"method": "int8"} | keys))) == count


def test_a_rough_embedder_is_not_folded():
    assert not folded_rows(dqc.quantize(FOLDING[QWEN].build(), "int8"))


def test_a_layer_that_its_method_holds_more_closely_stays_quantized():
    model = foldable(H3)
    model.transformer_blocks[0].adaln_proj.linear.weight.data.sign_()  # Exact in INT8.
    plan = dqc.quantize(model, {"method": "int8", "rotation": False})
    assert [row.name for row in folded_rows(plan)] == ["transformer_blocks.1.adaln_proj.linear"]


@pytest.mark.parametrize(
    ("scheduler", "folds"),
    [
        (diffusers.DDPMScheduler, True),
        (lambda: diffusers.DDPMScheduler(num_train_timesteps=4000), False),
        (diffusers.CMStochasticIterativeScheduler, False),
    ],
)
def test_a_scheduler_with_other_timesteps_rules_it_out(scheduler, folds, tmp_path):
    pipe = diffusers.DDPMPipeline(foldable_unet(), scheduler())
    pipe.save_pretrained(tmp_path)
    assert bool(folded_layers(dqc.load(tmp_path, "int8").unet)) == folds
    assert bool(folded_rows(dqc.quantize(pipe, "int8"))) == folds


def test_a_dry_run_and_fit_give_a_bound(h3_folder):
    def dry_run(*flags):
        return json.loads(dqc_command("quantize", h3_folder, "-m", "int8", "--dry-run", "--json", *flags).stdout)

    bound = dry_run()
    assert dqc.plan_of(dqc.load(h3_folder, "int8")).bytes <= bound["bytes"] < dry_run("--no-fold-modulation")["bytes"]
    assert {row["why"] for row in bound["layers"] if row["folded_rank"]} == {"sees only the time: rank 16 at most"}
    assert Sizer({"": foldable(H3)}, None, 10**9).footprint("", {"method": "int8"}).weight_bytes == bound["bytes"]


def test_an_export_leaves_it_out(h3_folder, tmp_path):
    plan = quantize_files(h3_folder, dqc.Recipe.of("fp8"), tmp_path / "out", layout="compressed-tensors")
    assert not folded_rows(plan)
    assert relative_error(run(H3, dqc.load(tmp_path / "out")), run(H3, foldable(H3))) < 0.1


@pytest.mark.parametrize(
    "damage", [{"rank": 10**12}, {"rank": 16}, {"layers": ["proj_in.x"]}, {"embedder": "x"}, {"activations": ["exec"]}]
)
def test_a_damaged_record_is_refused(h3_folder, tmp_path, damage):
    dqc.load(h3_folder, "int8").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["folded_modulation"] |= damage
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(dqc.DqcError, match=r"config\.json"):
        dqc.load(tmp_path)
