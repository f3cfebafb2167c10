"""Child processes that start with torch and diffusers imported, which saves each of them about 8 s.

They are forks of a server that has run nothing. Where a test is about imports, about memory, or about a variable that
a library reads as it is imported, it needs a new interpreter: `tests.support.cli.python`.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from torch import distributed

TIMEOUT_SECONDS = 900
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "dqc.api",
        "dqc.cli.main",
        "diffusers.pipelines.flux.pipeline_flux",
        "torch._inductor.compile_fx",
        "tests.support.models",
        __name__,
    ]
)


def forked_python(*arguments, **environment):
    """Like `python`. The arguments are a script's, or begin with -m or -c."""
    with _started(arguments, environment) as finish:
        return finish()


def two_ranks(*arguments):
    """Run one program on two ranks, as torchrun does, and return what each printed. Both must succeed."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = distributed.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    group = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with (
        _started(arguments, group | {"RANK": "0", "LOCAL_RANK": "0"}) as finish_first,
        _started(arguments, group | {"RANK": "1", "LOCAL_RANK": "1"}) as finish_second,
    ):
        results = finish_first(), finish_second()
    assert [result.returncode for result in results] == [0, 0], "\n".join(result.stderr[-3000:] for result in results)
    return [result.stdout for result in results]


@contextmanager
def _started(arguments, environment):
    """Yield a function that waits for the child's result."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        child = CONTEXT.Process(target=_run, args=(arguments, os.environ | environment, outputs))
        child.start()

        def finish():
            child.join(TIMEOUT_SECONDS)
            assert not child.is_alive(), f"{arguments} did not end: {outputs[1].read_text()[-3000:]}"
            return subprocess.CompletedProcess(arguments, child.exitcode, *(path.read_text() for path in outputs))

        try:
            yield finish
        finally:
            child.kill()
            child.join()


def _run(arguments, environment, outputs):
    gc.freeze()  # Or each collection would walk, and so copy, all that the imports made.
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    try:
        match arguments:
            case ["-m", module, *rest]:
                sys.argv = [module, *rest]
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            case ["-c", source, *rest]:
                sys.argv = ["-c", *rest]
                exec(source, {"__name__": "__main__"})
            case [script, *_]:
                sys.argv = arguments
                runpy.run_path(script, run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would leave without them.
