#!/usr/bin/env -S python3 -B
"""Builds the suites with CMake, runs their GPU cases, and writes one report.

The most telling cases run first, until the budget is spent. A case that needs more
GPUs than there are runs with all its ranks on one. The programs of suites/nccl_rules
run on real NCCL, and what happens is compared with their verdicts on nccl_on_cpu.

Exits with 0 if everything was built, a case ran on a GPU and none failed, and with 1
if not. Needs Python 3.10, CMake 3.24, GCC 12, and PyTorch or LOCKSTEP_LIBTORCH.
"""

import argparse
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import report
from cases import Case, NotListed, Outcome, timed_cases
from cmake_build import Build, build_suites, cores
from commands import ROOT, Budget, OutOfTime, execute
from model import Result, Status, result_of


def seconds(text: str) -> float:
    match = re.fullmatch(
        r"(\d+\.?\d*) *(s|secs?|seconds?|m|mins?|minutes?|h|hours?)",
        text.strip().lower(),
    )
    if match is None or float(match[1]) == 0:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a positive time with a unit, such as 8m or 90s"
        )
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2][0]]


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def suite_names(text: str) -> list[str]:
    names = text.lower().replace("-", "_").replace(",", " ").split()
    return [name.removesuffix("_test") + "_test" for name in names]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--budget", type=seconds, default="8m", help="with the build (default: 8m)")
    add(
        "--report",
        type=Path,
        default="gpu-report.txt",
        help="the file to write (default: %(default)s)",
    )
    add(
        "--suites",
        type=suite_names,
        action="extend",
        default=[],
        help="only these, such as nccl_rules,gather",
    )
    add("--filter", default="*", help="only these cases, as for --gtest_filter")
    add(
        "--jobs",
        type=positive,
        default=max(1, min(4, cores() // 2)),
        help="how many cases share the GPUs at a time (default: %(default)s)",
    )
    add("--build-dir", type=Path, default=ROOT / "build/gpu", help="CMake's folder")
    arguments = parser.parse_args()
    try:
        arguments.report.write_text("FAILED. The run ended before any case.\n")
    except OSError as error:
        parser.error(f"cannot write the report {arguments.report}: {error.strerror}")
    return arguments


def find_cases(build: Build, pattern: str, budget: Budget) -> list[Case]:
    """Returns the cases in the order in which to run them."""
    turns = []
    for program in build.programs:
        try:
            turns += timed_cases(program, pattern, budget)
        except (NotListed, OutOfTime) as error:
            build.problems.append(
                (f"{program.name} did not list its cases.", str(error))
            )
    return [case for _, case in sorted(turns, key=lambda turn: turn[0])]


def main() -> int:
    arguments = parse_arguments()
    budget = Budget(arguments.budget, time.monotonic())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: budget.end_now())

    facts = [f"The budget was {budget.seconds:.0f} s, on {cores()} cores."]
    with suppress(OutOfTime):
        query = [
            "nvidia-smi",
            "--query-gpu=name,driver_version",
            "--format=csv,noheader",
        ]
        facts.append("GPUs and driver: " + execute(query, budget, 0.1).output.strip())
    print(*facts, f"Building in {arguments.build_dir}", sep="\n", flush=True)
    build = build_suites(arguments.build_dir.absolute(), arguments.suites, budget)
    for sentence, output in build.problems:
        print(sentence, report.excerpt(output), sep="\n", flush=True)
    facts.append(f"The build took {budget.spent():.0f} s.")

    results = {
        case: Result(Status.SKIPPED, Outcome("skipped", case.lacks))
        if case.lacks
        else Result(Status.NOT_REACHED, Outcome(""))
        for case in find_cases(build, arguments.filter, budget)
    }

    def write_report(*notes: str) -> None:
        text = report.text(build, results, [*facts, *notes])
        arguments.report.write_text(text, errors="backslashreplace")

    with ThreadPoolExecutor(arguments.jobs) as pool:
        to_run = [case for case in results if not case.lacks]
        jobs = {pool.submit(result_of, case, budget): case for case in to_run}
        for job in as_completed(jobs):
            with suppress(OutOfTime):
                result = results[jobs[job]] = job.result()
                print(f"{result.status.value}: {report.title(jobs[job])}", flush=True)
                # A machine that is taken away still leaves a report.
                write_report("This report was written before the end of the run.")
    if budget.seconds == 0:
        build.problems.insert(0, ("The run was interrupted.", ""))
    write_report(f"The whole run took {budget.spent():.0f} s.")
    print(report.headline(build, results), f"See {arguments.report}")
    return 0 if report.is_success(build, results) else 1


if __name__ == "__main__":
    sys.exit(main())
