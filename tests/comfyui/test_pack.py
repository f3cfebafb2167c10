"""The repository as a node pack."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support import comfyui
from tests.support.manual import ROOT

PACK = ("__init__.py", "pyproject.toml", "dqc", "example_workflows")
# In a new process, as ComfyUI starts: its own nodes, then those in custom_nodes. Then its validator.
START = """
import asyncio, json, os, sys
sys.path.insert(0, os.environ["COMFYUI"])
from comfy.cli_args import args
args.cpu, args.base_directory = True, sys.argv[1]
import utils.json_util, execution, nodes

async def start():
    await nodes.load_custom_node(os.path.join(os.environ["COMFYUI"], "comfy_extras", "nodes_sd3.py"))
    await nodes.init_external_custom_nodes()
    prompt = json.loads(sys.argv[2])
    for node in prompt.values():
        kinds = nodes.NODE_CLASS_MAPPINGS[node["class_type"]].INPUT_TYPES()
        widgets = iter(node.pop("widgets"))
        for name, (_, *options) in (kinds["required"] | kinds.get("optional", {})).items():
            if name not in node["inputs"]:
                node["inputs"][name] = next(widgets)
                if options and options[0].get("control_after_generate"):
                    next(widgets)
        assert next(widgets, None) is None
    is_valid, error, _, faults = await execution.validate_prompt("example", prompt, None)
    assert is_valid and not faults, (error, faults)
    print(sys.modules["dqc"].__file__)

asyncio.run(start())
"""


def as_prompt(workflow):
    """As the interface sends a graph, but with the widgets' values still in a list."""
    sources = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    return {
        str(node["id"]): {
            "class_type": node["type"],
            "inputs": {socket["name"]: sources[socket["link"]] for socket in node["inputs"]},
            "widgets": node["widgets_values"],
        }
        for node in workflow["nodes"]
    }


def test_the_manager_installs_what_pip_would():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#")] == project["dependencies"]


@pytest.mark.parametrize("workflow", [pytest.param("flux_int8.json", marks=comfyui.needs_comfyui)])
def test_a_copy_in_custom_nodes_loads_and_its_workflow_is_valid(workflow, tmp_path):
    pack = tmp_path / "custom_nodes" / "dqc"
    pack.mkdir(parents=True)
    for name in PACK:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, pack / name)
    files = "diffusion_models/flux1-dev", "text_encoders/clip_l", "text_encoders/t5xxl_fp16", "vae/ae"
    for path in (tmp_path / "models" / f"{name}.safetensors" for name in files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    prompt = as_prompt(json.loads((pack / "example_workflows" / workflow).read_text()))
    command = [sys.executable, "-c", START, tmp_path, json.dumps(prompt)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.splitlines()[-1] == str(pack / "dqc" / "__init__.py")
    assert "pyproject.toml" not in result.stderr
