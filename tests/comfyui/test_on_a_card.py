"""ComfyUI's own memory management, with dqc's layers on the simulated card."""

from contextlib import nullcontext

import pytest

from tests.support import comfyui
from tests.support.card_tensors import is_on_card
from tests.support.comfyui_nodes import FAMILIES, add_lora, load, noise, sample
from tests.support.loras import save
from tests.support.models import relative_error
from tests.support.simulated_card import simulated_card

pytestmark = comfyui.needs_comfyui


@pytest.mark.parametrize(("state", "resident"), [("NORMAL_VRAM", 1), ("NO_VRAM", 0)])
def test_weights_and_loras_move_to_the_card_and_back(state, resident, models, monkeypatch):
    management, family = comfyui.start().model_management, FAMILIES["qwen"]
    stem = "diffusion_model.transformer_blocks.0.attn"
    tensors = {f"{stem}.to_q.lora_B.weight": noise(256, 4), f"{stem}.to_q.lora_A.weight": 0.05 * noise(4, 256)}
    file = save(models / "card.safetensors", tensors | {f"{stem}.to_v.diff": 0.05 * noise(256, 256)}).name
    recipe = "step_cache: 0.5\nactivations: none"
    expected = sample(add_lora(load("qwen.safetensors", "int8", recipe), file), family)
    management.unload_all_models()

    monkeypatch.setattr(management, "cpu_state", management.CPUState.GPU)
    monkeypatch.setattr(management, "vram_state", management.VRAMState[state])
    with simulated_card() as card:
        statistics = dict.fromkeys(("active_bytes.all.current", "reserved_bytes.all.current"), 0)
        monkeypatch.setattr("torch.cuda.memory_stats", lambda device: statistics)
        monkeypatch.setattr("torch.cuda.device", lambda device: nullcontext())
        patcher = add_lora(load("qwen.safetensors", "int8", recipe), file)
        idle = card.allocated
        assert relative_error(sample(patcher, family).cpu(), expected) < 1e-4
        share = (card.allocated - idle) / patcher.model_size()
        assert share == pytest.approx(resident, abs=0.05)
        management.unload_all_models()
        assert not any(map(is_on_card, patcher.model.state_dict().values()))
