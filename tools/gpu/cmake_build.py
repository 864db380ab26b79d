"""Builds the suites with CMake."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from cases import MOST_TELLING, RULES
from commands import ROOT, Budget, OutOfTime, execute

# The rest of the budget is kept for the programs that are built by then.
SHARE_OF_BUDGET = 0.75


@dataclass
class Build:
    programs: list[Path] = field(default_factory=list)
    # The compiler and the LibTorch, as CMake has printed them.
    facts: list[str] = field(default_factory=list)
    # A sentence and the output that goes with it, for each thing that went wrong.
    problems: list[tuple[str, str]] = field(default_factory=list)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def configure_command(folder: Path) -> list[str]:
    command = ["cmake", "-S", str(ROOT), "-B", str(folder)]
    command += ["-G", "Ninja" if shutil.which("ninja") else "Unix Makefiles"]
    command += ["-DLOCKSTEP_GPU_SUITES=ON", "-DLOCKSTEP_INSTALL=OFF"]
    command += [f"-DPython_EXECUTABLE={sys.executable}"]
    command += [f"-DLOCKSTEP_LIBTORCH={os.environ.get('LOCKSTEP_LIBTORCH', '')}"]
    deps = ROOT / "deps"
    if deps.is_dir():
        # The packed libraries need a later libstdc++ than the compiler may have.
        search = "-L" + shlex.quote(str(deps / "lib"))
        command += [f"-DCMAKE_PREFIX_PATH={deps}", f"-DCMAKE_EXE_LINKER_FLAGS={search}"]
    return command


def build_suites(folder: Path, wanted: list[str], budget: Budget) -> Build:
    """Builds the `wanted` programs, or all if it is empty, as far as it can."""
    build = Build()
    # A program of an earlier build must not stand in for one that fails now.
    for old in folder.glob("suites/*_test"):
        old.unlink()
    names: list[str] = []
    try:
        configured = execute(configure_command(folder), budget, SHARE_OF_BUDGET)
        if configured.status != 0:
            build.problems.append(("CMake could not configure.", configured.output))
            return build
        build.facts = re.findall(
            "The CXX compiler .*|Lockstep uses .*", configured.output
        )
        if "CUDA_HOME" in configured.output:
            build.problems.append(("CUDA's headers are missing.", configured.output))
            return build
        known = (folder / "suites.txt").read_text().split()
        if unknown := sorted(set(wanted) - set(known)):
            choice = "The suites are " + ", ".join(known)
            build.problems.append((f"There is no suite {unknown[0]}.", choice))
            return build
        names = [name for name in known if name in wanted or not wanted]
        # If the build is stopped, the most telling programs should be done.
        names.sort(key=lambda name: (name != RULES, name not in MOST_TELLING))

        command = ["cmake", "--build", str(folder), "--parallel", str(cores())]
        command += ["--target", *(f"suites_{name}" for name in names)]
        command += ["--", "-k0" if shutil.which("ninja") else "-k"]
        built = execute(command, budget, SHARE_OF_BUDGET)
        if built.status != 0:
            # Progress and warnings would crowd the errors out of the report.
            noise = r"(?m)^(\[[ \d/%]+\]|.*: warning:) .*\n"
            errors = re.sub(noise, "", built.output)
            build.problems.append(("The build failed.", errors))
    except OutOfTime as stopped:
        sentence = "The build was stopped unfinished. Another run will continue it."
        build.problems.append((sentence, "\n".join(stopped.output.splitlines()[-1:])))

    paths = [folder / "suites" / name for name in names]
    build.programs = [path for path in paths if os.access(path, os.X_OK)]
    if missing := [path.name for path in paths if path not in build.programs]:
        build.problems.append(("These suites were not built:", ", ".join(missing)))
    return build
