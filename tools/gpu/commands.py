"""Runs commands within a time budget."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# The suites find their data files from here.
ROOT = Path(__file__).absolute().parents[2]

POLL_SECONDS = 0.05
SECONDS_TO_CLEAN_UP = 5


class OutOfTime(Exception):
    def __init__(self, output: str = "") -> None:
        self.output = output


@dataclass(eq=False)
class Budget:
    seconds: float
    start: float

    def spent(self) -> float:
        return time.monotonic() - self.start

    def is_over(self, share: float = 1) -> bool:
        return self.spent() >= self.seconds * share

    def end_now(self) -> None:
        self.seconds = 0


@dataclass
class Finished:
    status: int
    output: str


def stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        try:
            process.wait(SECONDS_TO_CLEAN_UP)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def execute(
    command: Sequence[str],
    budget: Budget,
    share: float = 1,
    variables: Mapping[str, str] = os.environ,
) -> Finished:
    """Stops the command and raises OutOfTime once `share` of the budget is spent."""
    if budget.is_over(share):
        raise OutOfTime()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            return Finished(127, f"cannot run {command[0]}: {error.strerror}")
        while process.poll() is None and not budget.is_over(share):
            time.sleep(POLL_SECONDS)
        status = process.returncode
        if status is None:
            stop(process)
        log.seek(0)
        if status is None:
            raise OutOfTime(log.read())
        return Finished(status, log.read())
