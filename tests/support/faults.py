"""Run a command again and again, with one fault at each point where it changes the disk.

Each run is a fork, which saves importing torch. It prints the number of points, or raises at the first harm.
"""

import errno
import gc
import hashlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import huggingface_hub
import torch

import dqc
from dqc.checkpoint import journal, manifest
from dqc.io.publish import WORK
from dqc.tools.tune import sensitivity
from tests.support import pipelines
from tests.support.cli import dqc_command

COMMAND, ROOT, MOST_POINTS = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
SOURCE, PLACE, EARLIER = ROOT / "source", ROOT / "place", ROOT / "earlier"
OUT = PLACE / ("out.yaml" if COMMAND == "tune" else "out")
SAMPLING = "--steps", 1, "--seeds", 1, "--dtype", "float32", "--offline"
CHANGES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir")


def arguments(method):
    return {
        "quantize": ("quantize", SOURCE, "-m", method, "--max-shard-size", "100kB", "--force"),
        "compare": ("compare", SOURCE, method, "--no-cache", "--probes", 0, *SAMPLING),
        "tune": ("tune", SOURCE, "-m", method, "--min-psnr", 5, "--force", *SAMPLING),
    }[COMMAND] + ("-o", OUT)


def digest(folder):
    return {
        str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in folder.rglob("*") if p.is_file()
    }


def outcome():
    """What the output says, once it has proved to be whole."""
    if COMMAND == "quantize":
        manifest.verify(OUT)
        return digest(OUT)
    if COMMAND == "tune":
        json.loads(OUT.with_suffix(".report.json").read_text())
        return dqc.Recipe.of(OUT)
    if not (OUT / "report.json").exists():  # Killed among the last renames: the new report waits, whole.
        assert dqc.Report.load(OUT / ".report.json.partial").passed
        return None
    (candidate,) = dqc.Report.load(OUT).candidates
    assert (OUT / candidate.samples[0].image).exists()
    assert f"{candidate.name} scores" in (OUT / "report.md").read_text()
    return candidate.name, candidate.psnr.mean


def run_with(fault, point):
    """The exit status, and the points that the run passed."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        passed = []

        def hook(event, details):
            is_write = (
                event == "open"
                and details[2] & (os.O_WRONLY | os.O_RDWR)
                and threading.current_thread() is threading.main_thread()
            )
            if (is_write or event in CHANGES) and str(details[0]).startswith(str(PLACE)):
                passed.append(event)
                if len(passed) - 1 == point and fault == "full":
                    raise OSError(errno.ENOSPC, "No space left on device")
                if len(passed) - 1 == point:
                    signal.raise_signal(signal.SIGKILL if fault == "kill" else signal.SIGINT)

        status = 99
        try:
            sys.addaudithook(hook)
            status = dqc_command(*arguments("int8")).exit_code
            os.write(writer, json.dumps(passed).encode())
        finally:
            os._exit(status)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        passed = json.loads(pipe.read() or "[]")
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), passed


def restore():
    shutil.rmtree(PLACE)
    shutil.copytree(EARLIER, PLACE)


signal.signal(signal.SIGINT, signal.default_int_handler)
huggingface_hub.constants.HF_HUB_OFFLINE = True
torch.set_num_threads(1)  # Threads do not survive a fork.
tempfile.tempdir, journal.SECONDS_BETWEEN_ENTRIES, sensitivity.CALLS = str(ROOT), 0.02, 1
pipelines.unconditional().save_pretrained(SOURCE)
source = digest(SOURCE)
assert dqc_command(*arguments("int8")).exit_code == 0
new = outcome()
assert dqc_command(*arguments("fp8")).exit_code == 0
old = outcome()
gc.freeze()  # Or each fork's collections would walk, and so copy, all that the imports made.
shutil.copytree(PLACE, EARLIER)
events = run_with(None, None)[1]
# The last renames, which replace the output, are tried one by one.
renames = [point for point, event in enumerate(events) if event == "os.rename"]
# So is each removal, where a run is quick.
removals = [point for point, event in enumerate(events) if event == "os.remove" and COMMAND == "quantize"]
points = sorted({*range(0, len(events), -(-len(events) // MOST_POINTS)), *renames[-5:], *removals, len(events) - 1})
FAULTS = [("kill", {-9}), ("interrupt", {130}), ("full", {2, 3})]
statuses = set()
for number, point in enumerate(points):
    for fault, expected in FAULTS if COMMAND == "quantize" else [FAULTS[0], FAULTS[1 + number % 2]]:
        restore()
        status, _ = run_with(fault, point)
        statuses.add(status)
        assert status in {0, *expected}, (fault, point, status)
        assert outcome() in ([new] if status == 0 else [old, new, *[None] * (fault == "kill")]), (fault, point)
        if COMMAND == "quantize" and (PLACE / ".out.partial" / "model_index.json").exists() and outcome() == old:
            staged = digest(PLACE / ".out.partial").items()
            unlike = [name for name, _ in staged - new.items() if not name.startswith(WORK)]
            is_begun = (PLACE / ".out.partial" / "model_index.json").read_text()
            assert not (unlike and is_begun), (fault, point, events[point], unlike)
        if fault == "kill" and (COMMAND == "quantize" or number % 2 == 0):
            assert run_with(None, None)[0] == 0, (fault, point)
            assert outcome() == new, (fault, point)
            assert not [path for path in PLACE.rglob(".*") if path.is_dir()], (fault, point)
assert digest(SOURCE) == source
assert {-9, 130, 3} <= statuses
print(len(points))
