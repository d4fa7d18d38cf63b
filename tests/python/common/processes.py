"""Running a script in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[3]


def start(*arguments, cwd=None, **environment):
    common = str(Path(__file__).parent)
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": common, **{k: str(v) for k, v in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0, timeout=600):
    """What it printed: its output if it is meant to succeed, and its errors if not."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output[-4000:] + errors[-4000:]
    return errors if status else output


def python(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def script(source, *arguments, **options):
    return python("-c", textwrap.dedent(source), *arguments, **options)
