"""One of two SGLang ranks. For each case it prints its error against the unquantized model, and that of `dqc.load`."""

import json
import os
import sys
from pathlib import Path

import torch

import dqc
from tests.support import sglang_on_cpu as host
from tests.support.models import relative_error

FOLDER = Path(sys.argv[1], os.environ["RANK"])
# FLUX joins attention's and the MLP's outputs for one layer, and each is split. A rotation group cuts across that.
RECIPES = {"weight-only": {"method": "fp8", "activations": "none"}, "even": "mxfp4", "uneven": "int8"}

host.start(FOLDER.with_name("rendezvous"), ranks=2)
with torch.no_grad():
    for family in ("FLUX.2", "Wan"):
        original, config = host.saved(family, FOLDER / family), host.FAMILIES[family][0]
        exact = host.output(family, dqc.load(original))
        for name, keys in RECIPES.items():
            # These have one group of 256 inputs, which two ranks cannot share.
            recipe = dqc.Recipe.of(keys).with_keys(ignore=["*.to_out.0", *["*.to_add_out"] * (family == "FLUX.2")])
            recipe.save(file := FOLDER / f"{name}.yaml")
            dqc.save(ours := dqc.load(original, recipe), checkpoint := FOLDER / f"{family}-{name}")
            expected = host.output(family, ours)
            for folder, flag in ((original, f"dqc:{file}"), (checkpoint, None)):
                model = host.load(folder, config, quantization=flag, tp_size=2, num_gpus=2)
                result = host.output(family, model)
                gathers = any(layer.dqc.columns.gathers for layer in model.modules() if hasattr(layer, "dqc"))
                errors = [relative_error(*pair) for pair in ((result, exact), (expected, exact), (result, expected))]
                print("RESULT", json.dumps([family, name, flag is None, gathers, *errors]))
