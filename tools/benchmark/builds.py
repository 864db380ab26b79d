"""Times builds as a user meets them. All times are in seconds."""

import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

from run_bazel import CHECKOUT, bazel, output_of

UNIT_SOURCE = """
#include "gmock/gmock.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
"""
UNIT_RULE = """
cc_library(
    name = "unit",
    srcs = ["unit.cc"],
    linkstatic = True,
    deps = ["@lockstep//third_party:googletest", "@lockstep//third_party:libtorch"],
)
"""

# Owns the projects that last from one sample to the next.
projects = ExitStack()


def timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def from_toolchain(command: str) -> str:
    """Returns what a command prints that may use tools/toolchain/install.sh."""
    script = f"source tools/toolchain/install.sh && {command}"
    return output_of("bash", "-c", script, folder=CHECKOUT).strip()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # It is not under /tmp, which Bazel's sandbox hides.
    folder = tempfile.mkdtemp(
        prefix="benchmark-", dir=from_toolchain('echo "$cache_dir"')
    )
    try:
        yield Path(folder)
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)
        shutil.rmtree(folder)


@contextmanager
def bazel_without_cache(workspace: Path) -> Iterator[Callable[..., str]]:
    """Gives a Bazel that has built nothing yet, and whose server has not started."""
    with scratch_folder() as folder:
        run = partial(bazel, f"--output_base={folder}", workspace=workspace)
        try:
            yield lambda command, *targets: run(
                command, "--disk_cache=", "--symlink_prefix=/", *targets
            )
        finally:
            run("shutdown")


@contextmanager
def project_from_manual(*files: tuple[str, str]) -> Iterator[Path]:
    """Gives a folder beside Lockstep with `files`, each the page and the title of a block."""
    with scratch_folder() as folder:
        (folder / "lockstep").symlink_to(CHECKOUT)
        project = folder / "project"
        project.mkdir()
        for page, title in (("primer", "mean_test.cc"), *files):
            text = (CHECKOUT / f"docs/{page}.md").read_text()
            block = re.findall(f'title="{title}"\n(.*?)```', text, re.DOTALL)[0]
            (project / title).write_text(block)
        yield project


bazel_project = partial(
    project_from_manual, ("bazel", "WORKSPACE"), ("primer", "BUILD.bazel")
)


def after_edit(source: Path, work: Callable[[], object]) -> float:
    """Adds a variable to `source`, so that its program must be linked and run again too."""
    with source.open("a") as file:
        file.write(f"int edit_{time.time_ns()} = 0;\n")
    return timed(work)


@cache
def warm_bazel() -> tuple[Path, Callable[..., str]]:
    project = projects.enter_context(bazel_project())
    (project / "unit.cc").write_text(UNIT_SOURCE)
    with (project / "BUILD.bazel").open("a") as file:
        file.write(UNIT_RULE)
    run = projects.enter_context(bazel_without_cache(project))
    run("test", "//...")
    return project, run


@cache
def warm_cmake() -> tuple[Path, Callable[[], str]]:
    project = projects.enter_context(project_from_manual(("cmake", "CMakeLists.txt")))
    tools = Path(from_toolchain("conda_prefix cmake"), "bin")
    prefix = from_toolchain("conda_prefix libtorch compiler common")
    run = partial(output_of, folder=project)
    run(
        tools / "cmake",
        "-Bbuild",
        "-GNinja",
        f"-DCMAKE_MAKE_PROGRAM={tools}/ninja",
        f"-DCMAKE_CXX_COMPILER={prefix}/bin/x86_64-conda-linux-gnu-g++",
        f"-DCMAKE_PREFIX_PATH={prefix}",
    )

    def build_and_test() -> str:
        run(tools / "cmake", "--build", "build")
        return run(tools / "ctest", "--test-dir", "build", "--no-tests=error")

    build_and_test()
    return project, build_and_test


def unit() -> float:
    project, run = warm_bazel()
    return after_edit(project / "unit.cc", partial(run, "build", "//:unit"))


def first_test() -> float:
    with bazel_project() as project, bazel_without_cache(project) as run:
        return timed(partial(run, "test", "//..."))


def edit_under_bazel() -> float:
    project, run = warm_bazel()
    return after_edit(project / "mean_test.cc", partial(run, "test", "//:mean_test"))


def edit_under_cmake() -> float:
    project, build_and_test = warm_cmake()
    return after_edit(project / "mean_test.cc", build_and_test)


def all_suites() -> float:
    with bazel_without_cache(CHECKOUT) as run:
        return timed(partial(run, "build", "//suites/..."))
