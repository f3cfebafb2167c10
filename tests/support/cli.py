import os
import socket
import subprocess
import sys

from typer.testing import CliRunner

from dqc.cli.main import app

TOY_FLAGS = ("--height", 64, "--width", 64, "--arg", "max_sequence_length=16", "--steps", 2)
ONE_STEP_FLAGS = (*TOY_FLAGS[:-1], 1)


def dqc_command(*arguments):
    """In this process, which saves importing torch."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return (
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=900)
