import os
import subprocess
import sys

from typer.testing import CliRunner

from dqc.cli.main import app

TOY_FLAGS = ("--height", 64, "--width", 64, "--arg", "max_sequence_length=16", "--steps", 2)


def dqc_command(*arguments):
    """In this process, which saves importing torch."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=900)
