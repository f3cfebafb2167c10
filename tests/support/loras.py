import inspect

import diffusers
import peft
import torch
from peft.utils import get_peft_model_state_dict
from safetensors.torch import save_file

from dqc.checkpoint.configs import with_current_names
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.lora import MergedTensor
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.tensor_files import pieces_of
from dqc.loading.load_plan import LoadPlan
from dqc.models.components import qualified
from tests.support.models import toy

TARGETS = ["to_q", "to_v", "proj_mlp", "norm1.linear", "x_embedder"]


def write_lora(folder, seed, strength=0.03, rank=4, text_encoder=False, **options):
    """A LoRA for the toy FLUX, saved as diffusers' training scripts save one."""
    pipe = toy(dtype="float32")
    torch.manual_seed(seed)
    arguments = {}
    parts = {"transformer": TARGETS} | ({"text_encoder": ["q_proj", "v_proj"]} if text_encoder else {})
    for part, targets in parts.items():
        config, model = (
            peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, **options),
            getattr(pipe, part),
        )
        model.add_adapter(config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=strength)
        arguments[f"{part}_lora_layers"] = get_peft_model_state_dict(model)
        arguments[f"{part}_lora_adapter_metadata"] = config.to_dict()
    pipe.save_lora_weights(folder, weight_name=f"lora-{seed}.safetensors", **arguments)
    return folder / f"lora-{seed}.safetensors"


def save(path, tensors, **metadata):
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, path, metadata or None)
    return path


def factors(stem, rows, columns, alpha=None, suffixes=(".lora_up.weight", ".lora_down.weight")):
    """One layer's rank-4 tensors, and the change that they mean."""
    up, down = torch.randn(rows, 4), torch.randn(4, columns)
    tensors = {stem + suffixes[0]: up, stem + suffixes[1]: down}
    if alpha is None:
        return tensors, up @ down
    return tensors | {f"{stem}.alpha": torch.tensor(alpha)}, up @ down * alpha / 4


def merged_by(lora, model, **options):
    """Each tensor that merging changes, as `component.name` -> (before, after), in FP32."""
    source = open_source(model, HubOptions(**options))
    found = {}
    for component, stream in LoadPlan.of(source, None, torch.float32, lora).streams.items():
        plain = with_current_names(stream.model, source.models[component].tensors)
        for name, tensor in stream.stored.items():
            if isinstance(tensor, MergedTensor):
                pair = (torch.cat([piece.values for piece in pieces_of(name, one)]) for one in (plain[name], tensor))
                found[qualified(component, name)] = tuple(values.float().view(tensor.shape) for values in pair)
    return found


def assert_changes(lora, model, expected, **options):
    """Just these tensors change, and by these amounts."""
    changes = {name: after - before for name, (before, after) in merged_by(lora, model, **options).items()}
    torch.testing.assert_close(changes, expected, atol=1e-4, rtol=1e-4)


def pipeline_folder(folder, pipeline_class, **parts):
    absent = {name: None for name, one in inspect.signature(pipeline_class).parameters.items()}
    pipeline_class(**absent | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()} | parts).save_pretrained(
        folder
    )
    return folder
