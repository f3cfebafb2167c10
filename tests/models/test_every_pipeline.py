"""All of diffusers' pipelines against what dqc reads of them.

The answers come from tables that are kept here, from the pipelines' source, and from diffusers' own checks.
A new name in diffusers fails here until it has been put in a table.
"""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
import typing
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
from diffusers.modular_pipelines import PipelineState
from torch import nn

from dqc.models.components import Kind, kind_of
from dqc.models.pipeline_info import PipelineInfo, schedulers_of, with_workflow

pytestmark = pytest.mark.slow

KINDS = {
    Kind.DENOISER: """decoder image_unet prior prior_prior super_res_first super_res_last text_unet transformer
        transformer_2 transformer_ref unconditional_transformer unet""",
    Kind.TEXT_ENCODER: """bert language_model pe prior_text_encoder prompt_enhancer prompt_upsampler qformer
        text_encoder text_encoder_2 text_encoder_3 text_encoder_4 vision_language_encoder""",
    Kind.AUTOENCODER: """audio_token_detokenizer audio_tokenizer audio_vae diffusion_decoder movq sound_tokenizer vae
        vocoder vqgan vqvae""",
    Kind.OTHER: """adapter caption_generator condition_encoder connectors controlnet depth_estimator duration_embedder
        duration_head image_embedder image_encoder image_normalizer image_project latent_upsampler latent_upscaler
        learned_classifier_free_sampling_embeddings motion_adapter prior_image_encoder projection_model
        prompt_enhancer_head rvq_depth_decoder safety_checker shap_e_renderer siglip temporal_latent_upsampler
        text_conditioner text_connector text_decoder text_proj watermarker""",
}
KIND_BY_NAME = {name: kind for kind, names in KINDS.items() for name in names.split()}
MEDIA = {"images": "images", "image": "images", "rgb": "images", "prediction": "images"}
MEDIA |= {"frames": "videos", "video": "videos", "videos": "videos"}
MEDIA |= {"audio": "audio", "audios": "audio", "sound": "audio"}
# Flags, text, embeddings, poses, and by-products of the pictures.
NOT_MEDIA = """action applied_safety_concept c2w depth image_embeddings image_embeds keyframe_positions keyframes latent
    negative_image_embeds negative_prompt_embeds negative_prompt_embeds_pooled nsfw_content_detected nsfw_detected
    pooled_prompt_embeds prompt_embeds prompt_embeds_pooled revised_prompts sequences text texts uncertainty
    unsafe_images watermark_detected"""
# By how the pipeline's name starts: where diffusers' examples take the sound's rate from.
SOUND_RATES = {
    "AceStep": "vae.sampling_rate",
    "AudioDiffusion": "mel.sample_rate",
    "AudioLDM": "vocoder.sampling_rate",
    "Cosmos3": "sound_tokenizer.sampling_rate",
    "DanceDiffusion": "unet.sample_rate",
    "Echo": "vocoder.output_sampling_rate",
    "Kandinsky6": "audio_vae.sample_rate",
    "LTX2": "vocoder.output_sampling_rate",
    "LongCatAudio": "vae.sample_rate",
    "MiniMaxH3": "audio_vae.sampling_rate",
    "MiniMaxMusic3": "vocoder.sampling_rate",
    "MusicLDM": "vocoder.sampling_rate",
    "PikaH3": "audio_vae.sampling_rate",
    "StableAudio": "vae.sampling_rate",
}


@cache
def subclasses(base):
    exported = (getattr(diffusers, name) for name in dir(diffusers))
    return [found for found in exported if isinstance(found, type) and issubclass(found, base) and found is not base]


def standard():
    return [found for found in subclasses(diffusers.DiffusionPipeline) if inspect.isfunction(found.__call__)]


def modular():
    return subclasses(diffusers.ModularPipeline)


def info_of(pipeline, workflow=None):
    return PipelineInfo.of_index(with_workflow({"_class_name": pipeline.__name__}, workflow))


@cache
def blocks_of(pipeline):
    return getattr(diffusers, pipeline.default_blocks_name)()


@cache
def call_source(pipeline):
    return textwrap.dedent(inspect.getsource(inspect.unwrap(pipeline.__call__)))


def classes_in(hint):
    return [found for part in typing.get_args(hint) for found in classes_in(part)] or [hint]


@cache
def components_of(pipeline):
    """Name -> the classes that it may have."""
    if pipeline in modular():
        return {spec.name: classes_in(spec.type_hint) for spec in blocks_of(pipeline).expected_components}
    return {name: classes_in(entry.annotation) for name, entry in inspect.signature(pipeline).parameters.items()}


def models_in(pipeline):
    pairs = ((name, found) for name, classes in components_of(pipeline).items() for found in classes)
    return [(name, found) for name, found in pairs if isinstance(found, type) and issubclass(found, nn.Module)]


def returned_fields(pipeline):
    if pipeline in modular():
        return [entry.name for entry in blocks_of(pipeline).outputs]
    module = sys.modules[inspect.unwrap(pipeline.__call__).__module__]
    results = (getattr(module, name) for name in re.findall(r"return (\w+Output)\(", call_source(pipeline)))
    return [entry.name for result in results for entry in dataclasses.fields(result)]


def test_there_are_that_many():
    assert len(standard()) > 280
    assert len(modular()) >= 48


def test_each_components_kind_and_every_denoiser_under_any_name():
    wrong = set()
    for name, model_class in {pair for pipeline in (*standard(), *modular()) for pair in models_in(pipeline)}:
        expected = Kind.OTHER if model_class.__name__ == "SpeechT5HifiGan" else KIND_BY_NAME[name]
        is_found_anywhere = kind_of("model", model_class) is Kind.DENOISER
        if kind_of(name, model_class) is not expected or is_found_anywhere != (expected is Kind.DENOISER):
            wrong.add((name, model_class.__name__))
    assert wrong == set()


def test_a_standard_pipelines_arguments_are_those_in_its_source():
    for pipeline in standard():
        signature, info = ast.parse(call_source(pipeline)).body[0].args, info_of(pipeline)
        names = [argument.arg for argument in signature.args[1:]]
        assert list(info.arguments) == names + [argument.arg for argument in signature.kwonlyargs]
        keywords = zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
        required = {*names[: len(names) - len(signature.defaults)], *(key.arg for key, value in keywords if not value)}
        required -= {"prompt", "class_labels", "generator"}
        assert required <= set(info.missing({})) <= required | {"image"}, pipeline
    for name, missing in {"QwenImageEdit": ["image"], "WanImageToVideo": ["image"], "FluxKontext": []}.items():
        assert info_of(getattr(diffusers, f"{name}Pipeline")).missing({}) == missing


def first_refused(blocks, given):
    """The input that diffusers' own check stops at, if each block makes its outputs and fills in its options."""
    state = PipelineState({entry.name: entry.default for entry in blocks.inputs if entry.default is not None} | given)
    for block in blocks.get_execution_blocks(**state.values).sub_blocks.values():
        try:
            values = block.get_block_state(state).as_dict()
        except ValueError as error:
            return re.search(r"'(\w+)'", str(error))[1]
        state.values |= dict.fromkeys(values, True)
        state.values |= {entry.name: True for entry in block.intermediate_outputs}
    return None


def test_a_modular_pipeline_is_asked_for_just_what_diffusers_would_miss():
    needs = {}
    for pipeline in modular():
        blocks, info = blocks_of(pipeline), info_of(pipeline)
        missing = info.missing({})
        assert bool(missing) == bool(first_refused(blocks, {"prompt": "a fox"})), pipeline
        assert first_refused(blocks, dict.fromkeys(["prompt", *missing], True)) is None, pipeline
        needs[pipeline.__name__.removesuffix("ModularPipeline")] = missing
    assert needs["MiniMaxH3"] == needs["LTX2"] == needs["QwenImage"] == needs["StableDiffusionXL"] == []
    assert needs["QwenImageEdit"] == needs["WanImage2Video"] == ["image"]
    assert needs["MiniMaxMusic3"] == ["lyrics"]


def test_every_workflow_keeps_its_components_and_asks_for_what_it_needs():
    for pipeline in modular():
        blocks = blocks_of(pipeline)
        index = {"_class_name": pipeline.__name__} | dict.fromkeys(components_of(pipeline), "an entry")
        for workflow, ways in (blocks._workflow_map or {}).items():
            kept = {name for name, entry in with_workflow(index, workflow).items() if entry == "an entry"}
            assert kept == set(blocks.get_workflow(workflow).component_names)
            given = {"prompt": True} | (ways[0] if isinstance(ways, tuple) else ways)
            refused = first_refused(blocks, given)
            assert info_of(pipeline, workflow).missing(given) == ([refused] if refused else []), (pipeline, workflow)


def test_every_picture_video_and_sound_is_among_the_outputs():
    for pipeline in (*standard(), *modular()):
        values = {name: np.zeros((1,) * 5) for name in returned_fields(pipeline)}
        assert values.keys() <= {*MEDIA, *NOT_MEDIA.split(), "latents", "sampling_rate"}, pipeline
        expected = {MEDIA[name]: id(value) for name, value in values.items() if name in MEDIA}
        assert expected or pipeline not in modular()
        if expected:
            inputs = dict.fromkeys(("audio", "image", "video"), "an input")
            result = PipelineState(inputs | values) if pipeline in modular() else values
            outputs = info_of(pipeline).outputs(result)
            assert {name: id(value) for name, value in outputs.items()} == expected, pipeline
            assert "audio" not in list(outputs)[:-1]


def test_the_sounds_rate_is_that_of_the_part_that_writes_it():
    for pipeline in (*standard(), *modular()):
        if "audio" not in map(MEDIA.get, returned_fields(pipeline)) or "Upsample" in pipeline.__name__:
            continue
        # Each setting of each part holds its own name.
        parts = {}
        for name, (part_class, *_) in components_of(pipeline).items():
            settings = inspect.signature((getattr(part_class, "config_class", None) or part_class).__init__).parameters
            parts[name] = SimpleNamespace(config=SimpleNamespace(**{key: f"{name}.{key}" for key in settings}))
        (expected,) = (source for start, source in SOUND_RATES.items() if pipeline.__name__.startswith(start))
        assert info_of(pipeline).rates(SimpleNamespace(**parts), {})[1] == expected, pipeline


def test_the_frame_rate_is_the_calls_or_else_the_pipelines():
    assert info_of(diffusers.LTX2Pipeline).rates(None, {}) == (24, None)
    assert info_of(diffusers.LTX2ModularPipeline).rates(None, {"frame_rate": 30}) == (30, None)
    assert info_of(diffusers.WanPipeline).rates(None, {}) == (None, None)
    for pipeline, rate in ((diffusers.MiniMaxH3ModularPipeline, 24), (diffusers.MiniMaxMusic3ModularPipeline, None)):
        assert info_of(pipeline).rates(pipeline(), {})[0] == rate


def test_every_scheduler_that_steps_belongs_to_a_denoiser():
    for pipeline in (*standard(), *modular()):
        if pipeline in modular():
            source = "".join(path.read_text() for path in Path(inspect.getfile(pipeline)).parent.glob("denoise*.py"))
        else:
            source = call_source(pipeline)
        stepped = set(re.findall(r"(\w*scheduler)\.step\(", source)) & components_of(pipeline).keys()
        pipe = SimpleNamespace(**{name: SimpleNamespace(name=name) for name in components_of(pipeline)})
        denoisers = [getattr(pipe, name) for name in vars(pipe) if KIND_BY_NAME.get(name) is Kind.DENOISER]
        found = {scheduler.name for denoiser in denoisers for scheduler in schedulers_of(pipe, denoiser)}
        # A protein's parts have a scheduler each and no main one, so all of its steps are computed.
        assert stepped <= found or not denoisers or (pipeline.__name__, found) == ("RFD4ProteinaPipeline", set())
