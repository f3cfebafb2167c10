"""Makes a clone of this repository in ComfyUI's `custom_nodes` a node pack. It is no part of the wheel."""

import importlib.util
import sys
from pathlib import Path


def comfy_entrypoint():
    if "dqc" not in sys.modules:
        # By its file: on `sys.path`, this folder would offer `tests` and `examples` to every other pack.
        spec = importlib.util.spec_from_file_location("dqc", Path(__file__).parent / "dqc" / "__init__.py")
        sys.modules["dqc"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["dqc"])
    from dqc.integrations.comfyui.nodes import Extension

    return Extension()
