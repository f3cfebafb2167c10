import json
import math
import shlex
import shutil
from functools import cache
from itertools import accumulate
from unittest.mock import patch

import diffusers
import huggingface_hub
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import dqc
from dqc.backends import Problem, expected
from dqc.checkpoint.tensor_files import StoredTensor
from dqc.io.keys import key_of
from dqc.models.components import models_of
from dqc.models.inventory import weight_bytes
from dqc.quant_methods import METHODS, spec_for
from dqc.tools.demo import TOY_FLUX
from dqc.tools.fit import cards, run
from dqc.tools.fit.cards import CARDS, Card
from dqc.tools.fit.choices import TRAITS
from tests.support import pipelines
from tests.support.cli import dqc_command
from tests.support.families import FAMILIES
from tests.support.models import quantized, relative_error, toy
from tests.support.simulated_card import simulated_card

TOY_SIZE = {"height": 64, "width": 64, "max_sequence_length": 16}
TOY_FLAGS = "--height", 64, "--width", 64, "--arg", "max_sequence_length=16", "--arg", "num_inference_steps=2"


def stable_diffusion():
    clip = toy().text_encoder
    unet = diffusers.UNet2DConditionModel(
        **FAMILIES["SD 1.5"].small | {"block_out_channels": (64, 128), "cross_attention_dim": clip.config.hidden_size}
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(32,))
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    return diffusers.StableDiffusionPipeline(vae, clip, toy().tokenizer, unet, scheduler, None, None, None, False)


def wan():
    parts = pipelines.video().components
    config = transformers.UMT5Config(vocab_size=128, d_model=128, d_kv=32, d_ff=512, num_layers=4, num_heads=4)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 32, "text_dim": 128, "ffn_dim": 512, "num_layers": 4}
    parts["transformer"] = diffusers.WanTransformer3DModel(**sizes, freq_dim=32, rope_max_seq_len=32)
    return diffusers.WanPipeline(**parts | {"text_encoder": transformers.UMT5EncoderModel(config)})


def kontext():
    return diffusers.FluxKontextPipeline(**toy().components)


SIZES = {
    kontext: TOY_SIZE | {"max_area": 64 * 64, "_auto_resize": False, "image": Image.new("RGB", (64, 32))},
    toy: TOY_SIZE,
    stable_diffusion: {"height": 32, "width": 32},
    wan: {"height": 64, "width": 64, "num_frames": 5, "max_sequence_length": 16, "guidance_scale": 1},
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def save(build):
        build().to(torch.bfloat16).save_pretrained(folder := tmp_path_factory.mktemp("fit"))
        return folder

    return save


@pytest.fixture(scope="module", autouse=True)
def _each_pipeline_is_traced_once():
    trace, traced = run.trace_activations, {}

    def once(source, models, sampling):
        key = source.location.folder.resolve(), next(iter(models.values())).dtype, key_of(sampling.arguments)
        return traced.get(key) or traced.setdefault(key, trace(source, models, sampling))

    with patch.object(run, "trace_activations", once):
        yield


def fit(folder, vram, arguments=TOY_SIZE, card=None):
    return run.fit(folder, Card.of(vram, card), arguments | {"num_inference_steps": 2})


def measured(folder, option, arguments, vram):
    """Each component's weights, the peak, and the bytes that crossed the bus in the last step."""
    with simulated_card(memory=vram) as card:
        pipe = dqc.load(folder, option.recipe, device="cuda", offload=option.offload)
        pipe.set_progress_bar_config(disable=True)
        card.reset_peak()
        moved = []

        def note(*unused):
            moved.append(card.transferred)
            return {}

        pipe(prompt="a red circle", num_inference_steps=2, callback_on_step_end=note, **arguments)
        return {name: weight_bytes(model) for name, model in models_of(pipe).items()}, card.peak, moved[1] - moved[0]


def case(build, method, offload, in_ci=False):
    marks = pytest.mark.slow if in_ci else pytest.mark.sweep
    return pytest.param(build, method, offload, marks=marks, id=f"{build.__name__}-{method}-{offload}")


IN_CI = {(toy, "int8", "block"), (stable_diffusion, "none", "block"), (wan, "int8", "block"), (wan, "none", "model")}
IN_CI |= {(toy, "none", "none"), (kontext, "none", "block")}
WAYS = [("none", "none"), ("none", "model"), ("none", "block"), ("int8", "none"), ("int8", "block")]


@pytest.mark.parametrize(
    ("build", "method", "offload"), [case(build, *way, (build, *way) in IN_CI) for build in SIZES for way in WAYS]
)
def test_the_peak_is_within_15_percent_and_the_weights_and_the_bus_are_exact(build, method, offload, folder_of):
    folder, arguments, vram = folder_of(build), SIZES[build], 30 * 10**6
    while True:  # Shrink the card until that offloading is the best for the method, and most blocks are streamed.
        option = next(row for row in fit(folder, vram, arguments, "h100").options if row.recipe["method"] == method)
        assert option.fits
        denoiser_bytes = option.components.get("transformer") or option.components["unet"]
        if option.offload.kind == offload and (offload != "block" or option.bus_bytes_per_step > denoiser_bytes / 2):
            break
        vram = option.peak_bytes * 9 // 10 if option.offload.kind == "block" else option.peak_bytes - 1
    components, peak, bus = measured(folder, option, arguments, vram)
    print(f"{build.__name__}, {method}, {option.offload}: estimate / measurement = {option.peak_bytes / peak:.2f}")
    assert components == option.components
    assert option.peak_bytes == pytest.approx(peak, rel=0.15)
    assert option.bus_bytes_per_step == pytest.approx(bus, rel=0.02, abs=100)


@pytest.mark.slow
@pytest.mark.parametrize("build", [toy, stable_diffusion], ids=lambda build: build.__name__)
def test_the_peak_is_within_a_quarter_of_what_the_cpus_allocator_handed_out(build, folder_of):
    """Unlike the simulated card, that sees the kernels' own workspaces.

    Wan is left out: a CPU unfolds a small 3-D convolution's input to 27 times its size.
    """
    arguments = SIZES[build] | {"height": 2 * SIZES[build]["height"], "num_inference_steps": 2}
    estimate = run.fit(folder_of(build), Card.of("1GB", None), arguments, "float32").options[0]
    pipe = dqc.load(folder_of(build), dtype="float32")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        pipe("a red circle", **arguments)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert estimate.peak_bytes == pytest.approx(sum(map(weight_bytes, models_of(pipe).values())) + peak, rel=0.25)


def test_less_memory_first_costs_offloading_then_bits_and_never_a_crude_format():
    seen = []
    for vram in ("1GB", "6.4MB", "4.5MB", "3.1MB", "2.5MB", "1.6MB"):
        options = fit(TOY_FLUX, vram, card="rtx4090").options
        assert {option.recipe["method"] for option in options} == {"none", *METHODS}
        assert all(option.fits == (option.peak_bytes <= Card.of(vram, None).vram_bytes) for option in options)
        seen.append((options[0].recipe["method"], options[0].offload.kind))
    assert seen == [
        ("none", "none"),
        ("none", "model"),
        ("int8", "none"),
        ("w6a8", "model"),
        ("w4a8", "model"),
        ("int8", "block"),
    ]


def test_a_large_text_encoder_is_quantized_only_when_it_is_in_the_way(folder_of):
    folder, arguments = folder_of(wan), SIZES[wan] | {"height": 16, "width": 16, "num_frames": 1}
    roomy = fit(folder, "1GB", arguments).options
    assert not any("components" in option.recipe for option in roomy)
    best = fit(folder, roomy[0].components["text_encoder"], arguments).options[0]
    assert best.recipe["components"] == {"text_encoder": {"method": "int8", "activations": "none"}}
    assert weight_bytes(dqc.load(folder, best.recipe).text_encoder) == best.components["text_encoder"]


@pytest.mark.slow
@pytest.mark.parametrize(("done", "left"), [("transformer", "text_encoder"), ("text_encoder", "transformer")])
def test_a_quantized_file_leaves_the_other_components_to_choose_for(done, left, folder_of, tmp_path):
    folder, arguments = folder_of(wan), SIZES[wan] | {"height": 16, "width": 16, "num_frames": 1}
    dqc.save(dqc.load(folder, {"method": "none", "components": {done: "int8"}}), tmp_path / "half")
    roomy = fit(tmp_path / "half", "1GB", arguments)
    assert f"Quantized already: {done}." in " ".join(roomy.notes)
    sizes = roomy.options[0].components
    options = fit(tmp_path / "half", sizes["text_encoder"], arguments).options
    smallest = min(options, key=lambda option: option.components[left])
    assert smallest.components[left] < sizes[left]
    assert smallest.components[done] == sizes[done]
    assert weight_bytes(getattr(dqc.load(tmp_path / "half", smallest.recipe), left)) == smallest.components[left]


def test_it_reads_no_weight_and_its_recipe_and_commands_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--vram", "4.5MB", "--card", "NVIDIA GeForce RTX 3060", *TOY_FLAGS, "-o", "fit.yaml"
    with monkeypatch.context() as patched:
        patched.setattr(StoredTensor, "read", None)
        result = dqc_command("fit", TOY_FLUX, *flags, "--json")
    best, *others = json.loads(result.stdout)["options"]
    assert dqc.Recipe.of("fit.yaml") == dqc.Recipe.of(best["recipe"])
    assert {"method": "fp8", "activations": "none"} in [one["recipe"] for one in others if not one["native"]]
    assert dqc_command(*shlex.split(best["command"])[1:]).exit_code == 0
    with simulated_card((8, 6), memory=4_500_000):
        pipe = eval(best["load"], {"dqc": dqc})
        assert pipe("a red circle", num_inference_steps=1, **TOY_SIZE).images
    (again,) = fit("out/quantized", "4.5MB").options
    assert again.components == best["components"]
    assert "--force" in dqc_command("fit", TOY_FLUX, *flags).stderr


def test_a_hub_model_is_sized_from_its_headers_with_no_weight_downloaded(tmp_path, monkeypatch):
    snapshot = shutil.copytree(TOY_FLUX, tmp_path / "c0ffee", ignore=shutil.ignore_patterns("*.safetensors"))

    def download(repository, allow_patterns, **options):
        assert not any(pattern.endswith(".safetensors") for pattern in allow_patterns)
        return str(snapshot)

    def header(repository, name, **options):
        return huggingface_hub.parse_local_safetensors_file_metadata(TOY_FLUX / name)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    assert fit("owner/model", "4.5MB").options == fit(TOY_FLUX, "4.5MB").options


def test_when_nothing_fits_it_says_so_and_writes_nothing(tmp_path):
    result = dqc_command("fit", TOY_FLUX, "--vram", "50kB", *TOY_FLAGS, "-o", tmp_path / "fit.yaml")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "Nothing fits in 50.0 kB" in result.stdout


def test_a_lone_model_is_sized_with_a_word_on_what_is_missing(flux_folder):
    result = run.fit(flux_folder, Card.of("1GB", None))
    assert result.options[0].weight_bytes == weight_bytes(dqc.load(flux_folder))
    assert "only guessed" in result.notes[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--vram 12GB"),
        (("--vram", "12"), "12GB"),
        (("--vram", "1GB", "--ram", "32"), "--ram 32 has no unit"),
        (("--card", "rtx4091"), "rtx4090"),
        (("--vram", "1GB", "--arg", "hieght=3"), "height"),
        (("--vram", "1GB", "--arg", "max_sequence_length=9999"), "max_sequence_length"),
        (("--vram", "1GB", "-o", "recipe.txt"), ".yaml"),
    ],
)
def test_bad_input_names_the_cure(flags, message):
    result = dqc_command("fit", TOY_FLUX, *flags)
    assert (result.exit_code, message in result.stderr) == (2, True), result.output


def test_cards_are_known_by_their_usual_names_and_this_machines_by_asking():
    names = {
        "4090": 24,
        "RTX 4060 Ti 16GB": 16,
        "NVIDIA A100-SXM4-80GB": 80,
        "NVIDIA H100 80GB HBM3": 80,
        "Tesla T4": 16,
        "NVIDIA GeForce RTX 4090 Laptop GPU": 16,
        "4070-laptop": 8,
        "RTX 3060 Mobile": 6,
        "GeForce RTX 2070 with Max-Q Design": 8,
        "RTX 3080 Laptop 16GB": 16,
        "rtx4050": 6,
        "Radeon RX 7900 XTX 24GB": 24,
    }
    assert {name: Card.of(None, name).vram_bytes / 1e9 for name in names} == names
    with simulated_card((8, 9), memory=10**9):
        assert (Card.of(None, None).vram_bytes, Card.of(None, None).capability) == (10**9, (8, 9))


def test_the_ram_is_this_machines_only_if_the_card_could_be(monkeypatch):
    monkeypatch.setattr(cards, "free_ram_bytes", lambda: 7)
    assert Card.of("1GB", None).ram_bytes is None
    with simulated_card(memory=10**9):
        asked = (None, None), ("1GB", None), (None, "Simulated card sm90 1GB"), ("2GB", None), (None, "h100")
        assert [Card.of(*card).ram_bytes for card in asked] == [7, 7, 7, None, None]
        assert Card.of(None, None, "32GB").ram_bytes == 32 * 10**9


@pytest.mark.slow
def test_an_unknown_card_is_sized_by_its_vram():
    result = fit(TOY_FLUX, "4.5MB", card="rtx4091")
    assert result.options == fit(TOY_FLUX, "4.5MB").options
    assert "rtx4090" in result.notes[0]


@pytest.mark.slow
def test_less_ram_costs_bits_and_too_little_is_named_as_the_cause():
    def best(ram):
        result = dqc_command("fit", TOY_FLUX, "--vram", "2MB", "--card", "h100", "--ram", ram, *TOY_FLAGS, "--json")
        return json.loads(result.stdout)["options"][0]

    roomy = best("1GB")
    assert roomy["ram_bytes"] >= roomy["weight_bytes"]
    tight = best(roomy["ram_bytes"] - 1)
    assert tight["fits"]
    assert tight["ram_bytes"] < roomy["ram_bytes"]
    assert tight["snr_db"] < roomy["snr_db"]
    result = dqc_command("fit", TOY_FLUX, "--vram", "2MB", "--ram", "1MB", *TOY_FLAGS)
    assert result.exit_code == 1
    assert "with 1.0 MB of RAM" in result.stdout


@pytest.mark.slow
def test_input_pictures_count_and_a_blank_one_stands_in_for_one_that_is_needed(folder_of):
    def peak(size):
        arguments = SIZES[kontext] | {"image": size and Image.new("RGB", size)}
        return fit(folder_of(kontext), "1GB", arguments).options[0].peak_bytes

    assert peak(None) < peak((128, 128))
    folder = folder_of(pipelines.image_to_image)
    assert "input picture of 64 × 64" in fit(folder, "1GB").notes[0]


@pytest.mark.slow
def test_the_recommended_commands_run_on_the_card_that_they_are_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = dqc_command("fit", TOY_FLUX, "--vram", "1.9MB", "--card", "h100", *TOY_FLAGS, "--ram", "1GB", "--json")
    best = next(option for option in json.loads(result.stdout)["options"] if option["recipe"] == {"method": "none"})
    assert best["offload"].startswith("block:")
    with simulated_card(memory=1_900_000):
        result = dqc_command(*shlex.split(best["generate"].replace("FILE", "a.png"))[1:])
    assert result.exit_code == 0, result.output
    assert "ran out of memory" not in result.stderr


@pytest.mark.parametrize("capability", CARDS, ids=str)
def test_native_means_what_the_backends_say(capability):
    with simulated_card(capability, triton=True):
        problems = {name: Problem(spec_for(name), 1024, 1024, torch.bfloat16, torch.device("cuda")) for name in METHODS}
        native = {name for name, problem in problems.items() if expected(problem).native}
    assert native == {method for method in METHODS if capability >= TRAITS[method].native_from}


@pytest.mark.parametrize("method", METHODS)
def test_each_methods_rank_is_its_measured_signal_to_noise(method):
    x, weight = torch.randn(64, 1024), torch.randn(64, 1024)
    for activations, snr in zip((None, "none"), TRAITS[method], strict=False):
        layer = nn.Linear(1024, 64, bias=False)
        layer.weight.copy_(weight)
        output = quantized(layer, {"method": method, "activations": activations}, backend="reference")(x)
        assert -20 * math.log10(relative_error(output, x @ weight.T)) == pytest.approx(snr, abs=0.4)
