#!/usr/bin/env python3
"""Merges the XML reports of several CI jobs, and lists the tests that ran in none.

Each JOB is a GoogleTest XML file, or a folder with such files, such as a copy of
bazel-testlogs. A test is known by its name and by the folder of its report within
the job, which for Bazel is its target.

Exits with 0 if every test ran somewhere and failed nowhere, with 1 if not, and with
2 for input that cannot be read. Needs Python 3.9 or later, and nothing else.
"""

import argparse
import fnmatch
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from xml.etree import ElementTree

# Bazel's folders for the shards and the repeats of one target.
PART_OF_A_TARGET = re.compile(r"shard_\d+_of_\d+(_run_\d+_of_\d+)?|run_\d+_of_\d+")


class BadInput(Exception):
    pass


class Outcome(IntEnum):
    """Of two results of one test, the higher counts."""

    SKIPPED = 0
    PASSED = 1
    FAILED = 2


@dataclass(frozen=True, order=True)
class Test:
    target: str
    suite: str
    name: str

    def __str__(self) -> str:
        return f"{self.target} {self.suite}.{self.name}".strip()


@dataclass
class Result:
    job: str
    case: ElementTree.Element

    def outcome(self) -> Outcome:
        if any(child.tag in ("failure", "error") for child in self.case):
            return Outcome.FAILED
        if self.case.find("skipped") is not None or self.case.get("status") == "notrun":
            return Outcome.SKIPPED
        # --gtest_list_tests writes neither.
        if self.case.get("status") is None and self.case.get("time") is None:
            return Outcome.SKIPPED
        return Outcome.PASSED

    def reason(self) -> str:
        skipped = self.case.find("skipped")
        if skipped is None:
            return "not selected, disabled, only listed or not reached"
        # GoogleTest puts the file and the line first.
        text = re.sub(r"\A.*:\d+\n", "", skipped.get("message", ""))
        return " ".join(text.split()) or "no reason was given"


Results = dict[Test, list[Result]]


def reports_in(job: Path) -> list[Path]:
    if job.is_file():
        return [job]
    if not job.is_dir():
        raise BadInput(f"{job} does not exist")
    reports: list[Path] = []
    for folder, folders, files in os.walk(job):
        # These hold what tests wrote, and their earlier attempts.
        folders[:] = sorted(set(folders) - {"test.outputs", "test_attempts"})
        reports += [
            Path(folder, name)
            for name in sorted(files)
            if name.lower().endswith(".xml")
        ]
    return reports


def target_of(report: Path, job: Path) -> str:
    if report == job:
        return ""
    parts = report.parent.relative_to(job).parts
    return "/".join(part for part in parts if not PART_OF_A_TARGET.fullmatch(part))


def read_job(job: Path, results: Results) -> None:
    count = 0
    for report in reports_in(job):
        try:
            root = ElementTree.parse(report).getroot()
        except (ElementTree.ParseError, OSError, LookupError, ValueError) as error:
            raise BadInput(f"{report} cannot be read: {error}") from error
        for suite in root.iter("testsuite"):
            for case in suite.findall("testcase"):
                test = Test(
                    target_of(report, job),
                    case.get("classname", suite.get("name", "")),
                    case.get("name", ""),
                )
                results[test].append(Result(str(job), case))
                count += 1
    if count == 0:
        raise BadInput(f"{job} has no report with a test in it")


def deciding(results: list[Result]) -> Result:
    return max(results, key=Result.outcome)


def write_xml(results: Results, path: Path) -> None:
    root = ElementTree.Element("testsuites")
    suites: dict[tuple[str, str], ElementTree.Element] = {}
    for test in sorted(results):
        key = (test.target, test.suite)
        if key not in suites:
            suites[key] = ElementTree.SubElement(
                root, "testsuite", name=test.suite, package=test.target
            )
        result = deciding(results[test])
        result.case.set("job", result.job)
        suites[key].append(result.case)
    for element in [root, *suites.values()]:
        outcomes = [Result("", case).outcome() for case in element.iter("testcase")]
        element.set("tests", str(len(outcomes)))
        element.set("failures", str(outcomes.count(Outcome.FAILED)))
        element.set("skipped", str(outcomes.count(Outcome.SKIPPED)))
    try:
        ElementTree.ElementTree(root).write(
            path, encoding="UTF-8", xml_declaration=True
        )
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error}") from error


def print_summary(results: Results, allowed: list[str]) -> bool:
    """Returns whether all is well."""
    tests: dict[Outcome, list[Test]] = defaultdict(list)
    for test in sorted(results):
        tests[deciding(results[test]).outcome()].append(test)
    for test in tests[Outcome.FAILED]:
        print(f"Failed in {deciding(results[test]).job}: {test}")

    by_reasons: dict[str, list[Test]] = defaultdict(list)
    for test in tests[Outcome.SKIPPED]:
        reasons = {f"  {each.job}: {each.reason()}\n" for each in results[test]}
        by_reasons["".join(sorted(reasons))].append(test)
    missed = 0
    for text, group in sorted(by_reasons.items()):
        print(f"Ran in no job:\n{text}", end="")
        for test in group:
            names = (str(test), f"{test.suite}.{test.name}")
            excused = any(
                fnmatch.fnmatchcase(name, each) for name in names for each in allowed
            )
            missed += not excused
            print(f"    {test}{' (allowed)' if excused else ''}")
    print(
        f"{len(tests[Outcome.PASSED])} passed, {len(tests[Outcome.FAILED])} failed, "
        f"{len(tests[Outcome.SKIPPED])} ran in no job"
    )
    return missed == 0 and not tests[Outcome.FAILED]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", metavar="JOB", nargs="+", type=Path)
    parser.add_argument(
        "-o", "--output", type=Path, help="where to write the merged XML"
    )
    parser.add_argument(
        "--allow",
        metavar="PATTERN",
        action="append",
        default=[],
        help="tests that need not have run, such as '*.DISABLED_*'; may be repeated",
    )
    arguments = parser.parse_intermixed_args()
    results: Results = defaultdict(list)
    try:
        for job in arguments.jobs:
            read_job(job, results)
        if arguments.output:
            write_xml(results, arguments.output)
    except BadInput as error:
        print(f"merge_reports: {error}", file=sys.stderr)
        return 2
    return 0 if print_summary(results, arguments.allow) else 1


if __name__ == "__main__":
    sys.exit(main())
