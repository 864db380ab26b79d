"""Runs tools/bazel for the Python tools."""

import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def bazel(*arguments: str | Path, workspace: Path = CHECKOUT) -> str:
    """Returns Bazel's standard output, or exits with its errors if it fails."""
    return output_of(CHECKOUT / "tools/bazel", *arguments, folder=workspace)


def output_of(*command: str | Path, folder: Path) -> str:
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)
    return done.stdout
