from importlib import import_module

import pytest

from tests.support import comfyui
from tests.support.comfyui_nodes import write_families


@pytest.fixture(scope="session")
def _models(tmp_path_factory):
    comfyui.start()
    import_module("nodes")
    write_families(folder := tmp_path_factory.mktemp("models"))
    for kind in ("diffusion_models", "loras"):
        import_module("folder_paths").add_model_folder_path(kind, str(folder))
    return folder


@pytest.fixture
def models(_models, monkeypatch):
    """ComfyUI's folder of models and of LoRAs, with each family in it."""
    comfy = comfyui.start()
    detect = comfy.model_detection.model_config_from_unet

    def detect_and_shrink(state, *arguments, **options):
        """ComfyUI fixes Qwen-Image's width."""
        if (config := detect(state, *arguments, **options)) and config.unet_config.get("image_model") == "qwen_image":
            config.unet_config["num_attention_heads"] = len(state["img_in.weight"]) // 128
        return config

    monkeypatch.setattr(comfy.model_detection, "model_config_from_unet", detect_and_shrink)
    yield _models
    comfy.model_management.unload_all_models()
