#!/usr/bin/env python3
"""Merges the XML reports of several CI jobs, and lists the tests that ran in none.

Each JOB is a GoogleTest or JUnit XML file, or a folder with such files, such as a
copy of bazel-testlogs. A test is known by its name and by its target. The target is
the path of its report within the job, without ".xml" or Bazel's "/test.xml". A file
is a whole job too, so give a folder for the reports of several programs.

Exits with 0 if every test ran somewhere and failed nowhere, with 1 if not, and with
2 for input that cannot be read. Needs Python 3.9 or later, and nothing else.
"""

from __future__ import annotations

import argparse
import fnmatch
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from xml.etree import ElementTree

# Bazel's folders for the shards and the repeats of one target.
PART_OF_A_TARGET = re.compile(r"shard_\d+_of_\d+(_run_\d+_of_\d+)?|run_\d+_of_\d+")
# These folders hold what tests wrote, and their earlier attempts.
NOT_REPORTS = {"test.outputs", "test_attempts"}
BAZEL_LABEL = re.compile(r"@{0,2}([^/]*)//([^:]*)(?::(.+))?")

REPORT_TAGS = {"testsuites", "testsuite", "testcase"}
FAILURE_TAGS = {"failure", "error"}
# The words with which GoogleTest, Bazel and CTest mark a case. Any other word counts
# as not run, so that one that we do not know cannot pass.
PASSED_WORDS = {"run", "completed", "passed"}
FAILED_WORDS = {"fail", "failed", "failure", "error"}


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
        return f"{self.target} {self.full_name()}".strip()

    def full_name(self) -> str:
        return f"{self.suite}.{self.name}" if self.suite else self.name


@dataclass
class Result:
    job: str
    case: ElementTree.Element

    def outcome(self) -> Outcome:
        words = {
            self.case.attrib[key].strip().lower()
            for key in ("status", "result")
            if key in self.case.attrib
        }
        tags = {child.tag for child in self.case}
        if tags & FAILURE_TAGS or words & FAILED_WORDS:
            return Outcome.FAILED
        # --gtest_list_tests writes neither a status nor a time.
        only_listed = not words and self.case.get("time") is None
        if "skipped" in tags or words - PASSED_WORDS or only_listed:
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


def reports_in(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links. `above` has the folders that led here, so that a loop ends."""
    if above and path.suffix.lower() not in ("", ".xml") and not path.is_dir():
        return
    if not path.exists():
        raise BadInput(f"{path} does not exist, or is a link that leads nowhere")
    if not path.is_dir():
        if not above or path.suffix.lower() == ".xml":
            yield path
    elif path.resolve() not in above:
        for child in sorted(path.iterdir()):
            if child.name not in NOT_REPORTS:
                yield from reports_in(child, (*above, path.resolve()))


def target_of(report: Path, job: Path) -> str:
    if report == job:
        return ""
    return target_at(report.relative_to(job))


def target_at(path: Path) -> str:
    if path.suffix.lower() == ".xml":
        path = path.parent if path.stem == "test" else path.with_suffix("")
    return "/".join(part for part in path.parts if not PART_OF_A_TARGET.fullmatch(part))


def has_all_shards(report: Path) -> bool:
    shard = re.fullmatch(r"shard_\d+_of_(\d+)(.*)", report.parent.name)
    if shard is None:
        return True
    count, run = shard.groups()
    return all(
        (report.parents[1] / f"shard_{i + 1}_of_{count}{run}" / report.name).exists()
        for i in range(int(count))
    )


def failed_case(name: str, message: str) -> ElementTree.Element:
    case = ElementTree.Element("testcase", name=name)
    ElementTree.SubElement(case, "error", message=message)
    return case


def cases_in(
    element: ElementTree.Element, suite: str = ""
) -> list[tuple[str, ElementTree.Element]]:
    """Returns each case below `element` with its suite's name.

    A suite that has failed as a whole gets a case that says so.
    """
    if element.tag == "testcase":
        return [(element.get("classname", suite), element)]
    if element.tag in FAILURE_TAGS:
        message = element.get("message") or element.text or ""
        return [(suite, failed_case("(outside its tests)", message))]
    if element.tag not in REPORT_TAGS:
        return [each for child in element for each in cases_in(child, suite)]

    suite = element.get("name", suite)
    cases = [each for child in element for each in cases_in(child, suite)]
    counts = element.get("failures", "") + element.get("errors", "")
    if re.search("[1-9]", counts) and not any(
        Result("", case).outcome() == Outcome.FAILED for _, case in cases
    ):
        message = "the report counts a failure, and does not say of which test"
        cases.append((suite, failed_case("(outside its tests)", message)))
    return cases


def read_job(job: Path, output: Path | None, results: Results) -> dict[str, bool]:
    """Adds the job's tests. Returns its targets, and whether each has all its shards."""
    targets: dict[str, bool] = {}
    count = 0
    for report in reports_in(job):
        if output and report != job and report.resolve() == output.resolve():
            continue
        try:
            root = ElementTree.parse(report).getroot()
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            raise BadInput(f"{report} cannot be read: {error}") from error
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]  # Drops the namespace.
        if not any(element.tag in REPORT_TAGS for element in root.iter()):
            continue  # It is some other XML, such as a coverage report.
        target = target_of(report, job)
        targets[target] = targets.get(target, False) or has_all_shards(report)
        for suite, case in cases_in(root):
            test = Test(target, suite, case.get("name", ""))
            results[test].append(Result(str(job), case))
            count += 1
    if count == 0:
        raise BadInput(f"{job} has no report with a test in it")
    return targets


def target_named(line: str) -> str:
    """Converts a Bazel label such as //pkg:name to its folder in bazel-testlogs."""
    label = BAZEL_LABEL.fullmatch(line)
    if label is None:
        return target_at(Path(line))
    repository, package, name = label.groups()
    top = Path("external", repository) if repository else Path()
    return (top / package / (name or Path(package).name)).as_posix()


def read_targets(path: Path) -> set[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise BadInput(f"{path} must be saved as UTF-8: {error}") from error
    lines = [line.strip() for line in text.splitlines()]
    targets = {target_named(line) for line in lines if line and line[0] != "#"}
    if not targets:
        raise BadInput(f"{path} names no target")
    return targets


def add_missing(
    jobs: list[dict[str, bool]], expected: set[str], results: Results
) -> None:
    """Adds a test that did not run for each target whose tests are not all known."""
    with_tests = {test.target for test in results}
    for target in expected.union(*jobs):
        if not any(target in job for job in jobs):
            reason = "none has a report of this target"
        elif not any(job.get(target) for job in jobs):
            reason = "none has the reports of all shards of this target"
        elif target not in with_tests:
            reason = "the reports of this target have no test"
        else:
            continue
        test = Test(target, "", "(unknown tests)")
        case = ElementTree.Element("testcase", name=test.name)
        ElementTree.SubElement(case, "skipped", message=reason)
        results[test].append(Result("all jobs", case))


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
    ElementTree.ElementTree(root).write(path, encoding="UTF-8", xml_declaration=True)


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
            names = (str(test), test.full_name())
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
    parser.add_argument(
        "--expect",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="a file of targets that must have a report, one Bazel label or path to a line",
    )
    arguments = parser.parse_intermixed_args()
    results: Results = defaultdict(list)
    try:
        if arguments.expect and any(job.is_file() for job in arguments.jobs):
            raise BadInput(
                "--expect needs each job as a folder, which shows its targets"
            )
        expected = {each for path in arguments.expect for each in read_targets(path)}
        jobs = [read_job(job, arguments.output, results) for job in arguments.jobs]
        add_missing(jobs, expected, results)
        if arguments.output:
            write_xml(results, arguments.output)
    except (BadInput, OSError) as error:
        print(f"merge_reports: {error}", file=sys.stderr)
        return 2
    return 0 if print_summary(results, arguments.allow) else 1


if __name__ == "__main__":
    sys.exit(main())
