"""The ways in which the benchmark takes one sample."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from run_bazel import bazel

PACKAGE = "//tools/benchmark"
END_OF_CASE = re.compile(r"\[ +(OK|FAILED|SKIPPED) +\] \S+.*\(.*\)$")
CAUSE = re.compile(r"\[lockstep\] ([a-z-]+): ")


@cache
def program(name: str) -> list[str]:
    """Returns the command of a program in this folder, which it first builds."""
    if name.endswith(".py"):
        return [sys.executable, "-B", f"tools/benchmark/{name}"]
    bazel("build", f"{PACKAGE}:{name}")
    return [f"bazel-bin/tools/benchmark/{name}"]


@dataclass(frozen=True)
class Run:
    """Times are in milliseconds since the program was started."""

    starts: Sequence[float]
    ends: Sequence[float]
    exit: float
    figures: Sequence[float]


@dataclass(frozen=True)
class Workload:
    program: str
    name: str
    cases: int
    # OK, SKIPPED, or the kind of failure that each case must have.
    verdict: str = "OK"
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(self) -> Run:
        """Exits unless every case has the right verdict."""
        command = program(self.program)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("LOCKSTEP_", "GTEST_", "TORCH_"))
        }
        with tempfile.TemporaryDirectory() as folder:
            figures = Path(folder, "figures")
            figures.touch()
            start = time.monotonic()
            with subprocess.Popen(
                command,
                env={
                    **inherited,
                    **self.variables,
                    "BENCHMARK_WORKLOAD": self.name,
                    "BENCHMARK_CASES": str(self.cases),
                    "BENCHMARK_FIGURES": str(figures),
                    "GLOO_SOCKET_IFNAME": "lo",
                    "TMPDIR": folder,
                },
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as process:
                lines = [
                    (1000 * (time.monotonic() - start), line)
                    for line in process.stdout or []
                ]
            end = 1000 * (time.monotonic() - start)
            self.check([line for _, line in lines], process.returncode)
            return Run(
                starts=[at for at, line in lines if line.startswith("[ RUN ")],
                ends=[at for at, line in lines if END_OF_CASE.match(line)],
                exit=end,
                figures=[float(word) for word in figures.read_text().split()],
            )

    def check(self, lines: Sequence[str], status: int) -> None:
        matches = [END_OF_CASE.match(line) or CAUSE.match(line) for line in lines]
        verdicts = [match[1] for match in matches if match]
        fails = self.verdict not in ("OK", "SKIPPED")
        each = [self.verdict, "FAILED"] if fails else [self.verdict]
        if verdicts != each * self.cases or status != int(fails):
            sys.exit(
                f"{self.name} of {self.program} went wrong:\n{''.join(lines[-60:])}"
            )

    def per_case(self) -> float:
        """From the start of the first case to the end of the last, divided by their number."""
        run = self.run()
        return (run.ends[-1] - run.starts[0]) / self.cases

    def per_later_case(self) -> float:
        """The same without the first case, which may import modules or start a server."""
        run = self.run()
        return (run.ends[-1] - run.ends[0]) / (self.cases - 1)

    def slowest_case(self) -> float:
        run = self.run()
        return max(end - start for start, end in zip(run.starts, run.ends, strict=True))

    def whole(self) -> float:
        return self.run().exit

    def figure(self) -> float:
        """The mean of what the program has measured itself."""
        return statistics.fmean(self.run().figures)

    def largest_figure(self) -> float:
        return max(self.run().figures)


@cache
def compile_command(target: str) -> tuple[list[str], str]:
    """Returns what Bazel runs to compile the target's one file, and where."""
    program(target)
    query = f'mnemonic("CppCompile", {PACKAGE}:{target})'
    (action,) = json.loads(bazel("aquery", "--output=jsonproto", query))["actions"]
    return action["arguments"], bazel("info", "execution_root").strip()


def compile_time(target: str) -> float:
    arguments, root = compile_command(target)
    with tempfile.TemporaryDirectory() as folder:
        command = list(arguments)
        for flag in ("-o", "-MF"):
            command[command.index(flag) + 1] = f"{folder}/{flag}"
        start = time.monotonic()
        subprocess.run(command, cwd=root, check=True)
        return 1000 * (time.monotonic() - start)
