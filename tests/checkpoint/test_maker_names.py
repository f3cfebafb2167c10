import diffusers
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from dqc.checkpoint.maker_names import maker_tensors
from dqc.models.classes import build_on_meta
from tests.support.families import FAMILIES

SHALLOW = {"num_layers": 2, "num_single_layers": 2}
I2V = {"num_layers": 2, "image_dim": 1280, "added_kv_proj_dim": 5120}
CONFIGS = {
    "FLUX.1": ("FluxTransformer2DModel", SHALLOW | {"guidance_embeds": True}),
    "Chroma": ("ChromaTransformer2DModel", SHALLOW),
    "FLUX.2": ("Flux2Transformer2DModel", SHALLOW),
    "Qwen-Image": ("QwenImageTransformer2DModel", {"num_layers": 2}),
    "Z-Image": ("ZImageTransformer2DModel", {"n_layers": 2}),
    "Wan I2V": ("WanTransformer3DModel", I2V),
    "Wan VACE": ("WanVACETransformer3DModel", {"num_layers": 2, "vace_layers": [0, 1]}),
    "SkyReels V2": ("SkyReelsV2Transformer3DModel", {"num_layers": 2}),
    "ChronoEdit": ("ChronoEditTransformer3DModel", I2V),
    "HunyuanVideo": ("HunyuanVideoTransformer3DModel", SHALLOW),
    "FLUX 3": ("Flux3Transformer2DModel", SHALLOW | {"flow_map": True}),
    "Qwen-Image 2.1": ("QwenImage21Transformer2DModel", {"num_layers": 2}),
    "MiniMax-H3": ("MiniMaxH3Transformer3DModel", {"num_layers": 2}),
    "LTX-2": ("LTX2VideoTransformer3DModel", {"num_layers": 2}),
    "Krea 2": ("Krea2Transformer2DModel", {"num_layers": 2}),
    "Cosmos": ("CosmosTransformer3DModel", {"num_layers": 2, "extra_pos_embed_type": None}),
    "Ideogram 4.6": ("Ideogram46Transformer2DModel", {"num_layers": 2}),
    "SD3.5": ("SD3Transformer2DModel", {"num_layers": 3, "qk_norm": "rms_norm", "dual_attention_layers": (0,)}),
    "SD 1.5": ("UNet2DConditionModel", FAMILIES["SD 1.5"].real),
    "SDXL": ("UNet2DConditionModel", FAMILIES["SDXL"].real | {"transformer_layers_per_block": (1, 2, 2)}),
}


@pytest.mark.parametrize("family", CONFIGS)
def test_diffusers_converter_undoes_the_makers_names_and_fusions(family):
    class_name, config = CONFIGS[family]
    model = build_on_meta(getattr(diffusers, class_name), config)
    # At the published width, which some converters assume. One random column stands for each tensor.
    ours = {name: torch.rand(len(t), *[1] * (t.ndim - 1)) for name, t in model.state_dict().items()}
    prefix = "model.diffusion_model." * (class_name == "UNet2DConditionModel")
    theirs = {
        prefix + name: torch.cat([ours[part.name][part.start : part.stop] for part in parts])
        for name, parts in maker_tensors(model).items()
    }
    convert = SINGLE_FILE_LOADABLE_CLASSES[class_name]["checkpoint_mapping_fn"]
    torch.testing.assert_close(convert(checkpoint=theirs, config=dict(model.config)), ours, rtol=0, atol=0)
