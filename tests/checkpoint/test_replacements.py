"""`--with COMPONENT=FILE`, and `components=`."""

import json
import shutil

import diffusers
import pytest
import torch

import dqc
from dqc.checkpoint.fingerprint import content_key, sampled_key, source_key
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.provenance import provenance_of_source
from dqc.checkpoint.replacements import local_file
from dqc.checkpoint.single_file import open_source
from dqc.tools.demo import TOY_FLUX
from dqc.tools.runs.candidates import resolve
from dqc.tools.runs.command import without_local_path
from dqc.tools.runs.models import LiveModel, StoredModel
from tests.checkpoint import test_gguf
from tests.support import whole_pipelines
from tests.support.cli import ONE_STEP_FLAGS, dqc_command
from tests.support.hub import REPOSITORY, serving
from tests.support.loras import write_lora
from tests.support.models import paint, toy
from tests.support.single_files import PREFIX, assert_holds, maker_state, prefixed, write

EXACT = {"rtol": 0, "atol": 0}
TEXT_ENCODERS = ("text_encoder", "text_encoder_2")
CLIP = {"height": 16, "width": 16, "num_frames": 1, "max_sequence_length": 16}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The toy with another denoiser and another T5, and a folder with those two as other tools' files."""
    pipe, folder = toy(), tmp_path_factory.mktemp("files")
    for weight in (*pipe.transformer.parameters(), *pipe.text_encoder_2.parameters()):
        weight.data.mul_(1.03)
    write(folder / "tuned.safetensors", prefixed(PREFIX, maker_state(pipe.transformer)))
    state = {name: weight.float() for name, weight in test_gguf.in_llama_cpps_names(pipe.text_encoder_2).items()}
    test_gguf.save(folder / "t5.gguf", "t5encoder", state, split_max_tensors=8)
    return pipe, folder


def files_in(folder):
    return {"transformer": f"{folder}/tuned.safetensors", "text_encoder_2": f"{folder}/t5-00002-of-00002.gguf"}


def flags_for(components):
    return [word for pair in components.items() for word in ("--with", "=".join(map(str, pair)))]


@pytest.fixture
def hub(tmp_path, monkeypatch, tuned):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with serving(tmp_path / "remote", monkeypatch) as server:
        shutil.copytree(tuned[1], server.root / "other/files/split")
        shutil.copy(tuned[1] / "tuned.safetensors", server.root / "other/files/split/unwanted.safetensors")
        yield server


def weights_among(names):
    return {name for name in names if name.endswith((".safetensors", ".gguf"))}


@pytest.mark.slow
def test_only_what_is_not_replaced_is_downloaded(hub, tuned):
    components = files_in("other/files/split")
    assert torch.equal(paint(dqc.load(REPOSITORY, components=components)), paint(tuned[0]))
    assert weights_among(hub.asked) == {
        *components.values(),
        "other/files/split/t5-00001-of-00002.gguf",
        f"{REPOSITORY}/vae/diffusion_pytorch_model.safetensors",
        f"{REPOSITORY}/text_encoder/model.safetensors",
    }
    hub.asked.clear()
    dqc.load(REPOSITORY, components=components, local_files_only=True)
    assert not hub.asked


@pytest.mark.slow
@pytest.mark.parametrize(
    ("components", "message"),
    [
        ({"vae": "other/files/split/tuned.safetensors"}, "--with vae: .* seems to be"),
        ({"vae": "other/files/absent.gguf"}, "no file absent.gguf in other/files"),
        ({"vae": "other/absent/vae.gguf"}, "no file other/absent/vae.gguf here, and other/absent"),
        ({"vae": "other/files/vae.ckpt"}, "can run code"),
    ],
)
def test_a_wrong_file_is_refused_before_the_pipeline_is_downloaded(hub, components, message):
    with pytest.raises(dqc.DqcError, match=message):
        dqc.load(REPOSITORY, components=components)
    assert not any(name.startswith(REPOSITORY) for name in weights_among(hub.asked))


@pytest.mark.slow
def test_each_replacement_has_keys_of_its_own(hub, tuned, tmp_path):
    tuned[0].transformer.save_pretrained(hub.folder / "second")
    tuned[0].transformer.save_pretrained(tmp_path / "local")
    choices = [None, f"{REPOSITORY}/second", tmp_path / "local", tuned[1] / "tuned.safetensors"]
    sources = [open_source(REPOSITORY, HubOptions(components=file and {"transformer": file})) for file in choices]
    assert len(set(map(source_key, sources))) == 4
    assert len({content_key(source, ["transformer"], None, False) for source in sources}) == 4
    assert len({sampled_key(source, "transformer", None) for source in sources}) == 4


@pytest.mark.slow
def test_a_cache_hit_downloads_no_denoiser_beside_a_replaced_encoder(hub, tuned, tmp_path):
    options = {"cache": tmp_path / "weights", "components": {"text_encoder_2": files_in(tuned[1])["text_encoder_2"]}}
    miss = dqc.load(REPOSITORY, "int8", cache_dir=tmp_path / "first", **options)
    hit = dqc.load(REPOSITORY, "int8", cache_dir=tmp_path / "second", **options)
    assert torch.equal(paint(hit), paint(miss))
    assert {path.parent.name for path in (tmp_path / "second").rglob("*.safetensors")} == {"vae", "text_encoder"}


@pytest.mark.slow
def test_a_vision_tower_comes_along_in_one_precision(hub):
    for name in ("vl.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"):
        (hub.root / "other/files" / name).write_text(name)
    local_file("other/files@main/vl.gguf", HubOptions(), with_vision_tower=True)
    assert hub.asked == {"other/files/vl.gguf", "other/files/mmproj-F16.gguf"}


@pytest.mark.slow
def test_generate_downloads_only_once_its_output_can_be_written(hub, tmp_path):
    flags = "other/files/split/tuned.safetensors", "--config", REPOSITORY, "--prompt", "a circle", *ONE_STEP_FLAGS
    assert dqc_command("generate", *flags, "-o", tmp_path / "a.wav").exit_code == 2
    assert weights_among(hub.downloaded) == {flags[0]}
    assert dqc_command("generate", *flags, "-o", tmp_path / "a.png").exit_code == 0
    assert {name.split("/")[2] for name in weights_among(hub.downloaded)} == {"split", *TEXT_ENCODERS, "vae"}


def test_files_take_the_place_of_weights_that_are_absent(tuned, tmp_path):
    base = shutil.copytree(TOY_FLUX, tmp_path / "base")
    for name in files_in(tuned[1]):
        next((base / name).glob("*.safetensors")).unlink()
    pipe = dqc.load(base, components=files_in(tuned[1]))
    assert_holds(pipe.transformer, tuned[0].transformer.state_dict(), **EXACT)
    assert_holds(pipe.text_encoder_2, tuned[0].text_encoder_2.state_dict(), **EXACT)


@pytest.mark.slow
def test_a_checkpoint_holds_the_replacements_and_names_them_without_paths(tuned, tmp_path):
    flags = flags_for(files_in(tuned[1]))
    assert dqc_command("quantize", TOY_FLUX, "-m", "int8", *flags, "-o", tmp_path / "out").exit_code == 0
    live = dqc.load(TOY_FLUX, "int8", components=files_in(tuned[1]))
    assert torch.equal(paint(dqc.load(tmp_path / "out")), paint(live))
    dqc.save(live, tmp_path / "saved")
    names = {"transformer": "tuned.safetensors", "text_encoder_2": "t5-00002-of-00002.gguf"}
    for folder in (tmp_path / "out", tmp_path / "saved"):
        assert json.loads((folder / "dqc_manifest.json").read_text())["provenance"]["components"] == names
        assert "t5-00002-of-00002.gguf" in (folder / "README.md").read_text()
        assert not any(tuned[1].name.encode() + b"/" in path.read_bytes() for path in folder.rglob("*.*"))


@pytest.mark.slow
def test_a_merged_lora_is_recorded_only_while_its_model_stays(tuned, tmp_path):
    dqc.save(dqc.load(TOY_FLUX, "int8", lora=write_lora(tmp_path, 0)), merged := tmp_path / "merged")

    def loras(model, file):
        return provenance_of_source(open_source(model, HubOptions(components={"transformer": file}))).loras

    assert loras(merged, TOY_FLUX) == []
    assert [lora["components"] for lora in loras(TOY_FLUX, merged)] == [["transformer"]]


@pytest.mark.slow
def test_every_command_takes_the_flag(tuned, tmp_path):
    flags = flags_for(files_in(tuned[1]))
    assert dqc_command("inspect", TOY_FLUX, *flags).exit_code == 0
    fit = json.loads(dqc_command("fit", TOY_FLUX, "--vram", "8GB", "--json", *flags, *ONE_STEP_FLAGS[:-2]).stdout)
    assert all("t5-00002" in (option["command"] or option["load"]) for option in fit["options"])
    tuned[0].save_pretrained(tmp_path / "whole")
    sampling = (*ONE_STEP_FLAGS, "--prompt", "a circle", "--probes", 0, "--json", "-o", tmp_path / "report")
    result = dqc_command("compare", TOY_FLUX, tmp_path / "whole", *flags, *sampling)
    assert result.exit_code == 0
    assert json.loads(result.stdout)["candidates"][0]["samples"][0]["psnr"] == 100


@pytest.mark.slow
def test_two_experts_load_and_are_compared_together(tmp_path):
    original = whole_pipelines.wan_2_2()
    original.save_pretrained(base := tmp_path / "wan")
    high = write(tmp_path / "high.safetensors", maker_state(original.transformer))
    low = write(tmp_path / "low.safetensors", maker_state(original.transformer_2))
    swapped = dqc.load(base, components={"transformer_2": high, "transformer": low})
    assert_holds(swapped.transformer, original.transformer_2.state_dict(), **EXACT)
    assert_holds(swapped.transformer_2, original.transformer.state_dict(), **EXACT)
    with pytest.raises(dqc.DqcError, match="could be the transformer or the transformer_2"):
        open_source(high, HubOptions(config=base, needs_pipeline=True))

    assert dqc_command("quantize", base, "-m", "fp8", "--format", "comfyui", "-o", tmp_path / "out").exit_code == 0
    exported = resolve([tmp_path / "out"], StoredModel("reference", open_source(base)))[0].source.models
    for name in ("transformer", "transformer_2"):
        assert exported[name].origin.name == f"wan-fp8-{name}.safetensors"
    candidates = [f"{high}@transformer,{low}@transformer_2", f"{low}@transformer,{high}@transformer_2"]
    options = {"prompts": ["a fox"], "steps": 4, "probes": 0, "arguments": CLIP}
    report = dqc.compare(base, candidates, **options)
    right, wrong = (candidate.samples[0].psnr for candidate in report.candidates)
    assert wrong < right == 100
    assert str(tmp_path) not in json.dumps(report.to_dict())
    with pytest.raises(dqc.DqcError, match="two files for the transformer"):
        dqc.compare(base, f"{high}@transformer,{low}@transformer", **options)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(diffusers, "LTX2Pipeline"), reason="needs LTX-2")
def test_what_diffusers_split_off_a_denoiser_comes_with_its_file(tmp_path):
    pipe = whole_pipelines.ltx_2()
    pipe.save_pretrained(base := tmp_path / "ltx")
    projection = pipe.connectors.text_proj_in.weight.detach().clone()
    for weight in pipe.connectors.parameters():
        weight.data.add_(0.5)
    state = prefixed(PREFIX, maker_state(pipe.transformer) | maker_state(pipe.connectors))
    file = write(tmp_path / "ltx.safetensors", state)
    assert_holds(dqc.load(base, components={"transformer": file}).connectors, pipe.connectors.state_dict(), **EXACT)
    write(file, {name: tensor for name, tensor in state.items() if "text_embedding_projection" not in name})
    # ComfyUI keeps the projection with the text encoder.
    expected = pipe.connectors.state_dict() | {"text_proj_in.weight": projection}
    assert_holds(dqc.load(base, components={"transformer": file}).connectors, expected, **EXACT)
    write(file, {name: tensor for name, tensor in state.items() if "audio_embeddings_connector" not in name})
    with pytest.raises(dqc.DqcError, match="--with connectors="):
        dqc.load(base, components={"transformer": file})
    assert open_source(base, HubOptions(components={"transformer": file, "connectors": base})).models["connectors"]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(diffusers, "LTX2Pipeline"), reason="needs LTX-2")
def test_a_candidates_file_is_scored_with_the_connectors_that_it_holds(tmp_path):
    pipe = whole_pipelines.ltx_2()
    pipe.save_pretrained(base := tmp_path / "ltx")
    sound = maker_state(pipe.connectors)
    projection = {name: tensor for name, tensor in sound.items() if name.startswith("text_embedding_projection")}
    ruined = {name: tensor + 0.5 for name, tensor in sound.items() if name not in projection}
    denoiser = prefixed(PREFIX, maker_state(pipe.transformer) | ruined)
    weights = pipe.connectors.state_dict().items()
    expected = {name: tensor if "text_proj_in" in name else tensor + 0.5 for name, tensor in weights}

    def assert_ruined(stored):
        torch.testing.assert_close({name: tensor.whole() for name, tensor in stored.tensors.items()}, expected, **EXACT)

    file, reference = write(tmp_path / "ltx.safetensors", denoiser), StoredModel("reference", open_source(base))
    assert_ruined(resolve(file, reference)[0].component("connectors"))
    assert_ruined(resolve(file, LiveModel("reference", pipe))[0].replacements["connectors"].component(""))
    with pytest.raises(dqc.DqcError, match="two files for the connectors"):
        resolve(f"{file},{base / 'connectors'}", reference)
    vae = prefixed("vae.", pipe.vae.state_dict())
    bundle = write(tmp_path / "bundle.safetensors", denoiser | projection | vae)
    assert_ruined(resolve(bundle, reference)[0].component("connectors"))


def test_a_language_model_from_a_file_keeps_its_settings_for_writing(tmp_path):
    model = test_gguf.build("Qwen2ForCausalLM", tmp_path)
    model.generation_config.repetition_penalty = 1.25
    model.generation_config.save_pretrained(tmp_path)
    file = test_gguf.save(tmp_path / "a.gguf", "qwen2", test_gguf.in_llama_cpps_names(model))
    assert dqc.load(file, config=tmp_path).generation_config.repetition_penalty == 1.25


@pytest.mark.parametrize(
    ("components", "message"),
    [
        (["transformer"], "needs a component and a file"),
        (["vae=a.gguf", "vae=b.gguf"], "twice"),
        ({"vae": "/absent/vae.safetensors"}, "There is no file"),
        ({"transformr": TOY_FLUX}, "Did you mean.*transformer"),
        ({"scheduler": TOY_FLUX}, "no such model"),
        ({"vae": TOY_FLUX / "transformer"}, "the pipeline's vae is a AutoencoderKL"),
        ({"vae": TOY_FLUX / "model_index.json"}, "not a .safetensors or .gguf"),
        ({"vae": torch.nn.Linear(1, 1)}, "takes files and folders"),
    ],
)
def test_bad_replacements_are_explained(components, message):
    with pytest.raises(dqc.DqcError, match=message):
        dqc.load(TOY_FLUX, components=components)


def test_a_list_of_files_is_shown_without_its_folders():
    assert without_local_path("/home/a/x.gguf@transformer,/home/a/y.gguf,/home/a/z") == "x.gguf@transformer,y.gguf,z"
    assert without_local_path("--with=vae=/home/a/b,c.gguf") == "--with=vae=b,c.gguf"
