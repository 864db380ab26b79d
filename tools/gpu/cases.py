"""Finds the GPU cases of the suites, puts them in order, and runs one."""

import json
import os
import re
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

from commands import Budget, execute

RULES = "nccl_rules_test"

# These suites test Lockstep's own handling of NCCL, and the others test our
# libraries on top of it.
MOST_TELLING = {RULES, "checker_test", "nccl_test", "zoo_test"}


class NotListed(Exception):
    pass


@dataclass(frozen=True)
class Case:
    program: Path
    name: str
    # The value of --lockstep_backend, or "" for the backend that the case names.
    backend: str = ""
    # For a program of NCCL's rules, the mode of its groups: "lazy" or "eager".
    mode: str = ""
    checker: bool = True
    # What this machine lacks to run it.
    lacks: str = ""

    def flags(self) -> list[str]:
        # A filter cannot quote its own signs.
        flags = ["--gtest_filter=" + re.sub(r"[-:*]", "?", self.name)]
        flags += [f"--lockstep_backend={self.backend}"] if self.backend else []
        flags += [] if self.checker else ["--lockstep_check=off"]
        return [*flags, "--lockstep_standalone"]


@dataclass(frozen=True)
class Outcome:
    # "passed", "skipped", or the kind of the first cause.
    verdict: str
    sentence: str = ""
    output: str = ""


def environment(mode: str) -> dict[str, str]:
    """Returns our variables, without those that would change what a case does."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("LOCKSTEP_", "GTEST_", "NCCL_RULES_"))
    }
    # With leases, the cases would run one at a time on one GPU.
    variables["LOCKSTEP_GPU_LOCK"] = "off"
    return variables | ({"NCCL_RULES_MODE": mode} if mode else {})


def listed(like: Case, pattern: str, budget: Budget) -> list[Case]:
    """Returns the GPU cases of a program, with the settings of `like`."""
    command = [str(like.program), *like.flags(), f"--gtest_filter={pattern}"]
    command += ["--lockstep_list", "--lockstep_select=gpus"]
    result = execute(command, budget, variables=environment(like.mode))
    listing = re.search(
        r'^\{"tests": \[$.*?^\]\}$', result.output, re.MULTILINE | re.DOTALL
    )
    if result.status != 0 or listing is None:
        raise NotListed(result.output)

    cases = []
    for test in json.loads(listing[0])["tests"]:
        case = replace(like, name=test["name"])
        unmet = [each for each in test["requirements"] if each["unmet"]]
        if any("NCCL_RULES_MODE" in each["needs"] for each in unmet):
            continue
        lacks_only_more_gpus = bool(unmet) and all(
            re.fullmatch(r"needs \d+ GPUs, found [1-9].*", each["unmet"])
            for each in unmet
        )
        if lacks_only_more_gpus and test["backend"] == "nccl" and not test["all_gpus"]:
            name = case.name.removesuffix("/nccl")
            cases.append(replace(case, name=name, backend="nccl_one_gpu"))
        else:
            cases.append(replace(case, lacks="; ".join(x["unmet"] for x in unmet)))
    return cases


def breadth_first(cases: list[Case]) -> list[Case]:
    """Puts the first case of every test before the second case of any."""
    seen: Counter[str] = Counter()
    rounds = {}
    for case in cases:
        test = re.sub(r"/[^.]*$", "", case.name)
        rounds[case] = seen[test]
        seen[test] += 1
    return sorted(cases, key=rounds.__getitem__)


def timed_cases(program: Path, pattern: str, budget: Budget) -> list[tuple[int, Case]]:
    """Returns a program's cases, each with its turn among those of all programs."""
    if program.name != RULES:
        cases = breadth_first(listed(Case(program, ""), pattern, budget))
        stride = 4 if program.name in MOST_TELLING else 12
        return [(i * stride, case) for i, case in enumerate(cases)]

    cases = []
    for mode in ("lazy", "eager"):
        cases += listed(Case(program, "", "nccl", mode), pattern, budget)
    # A rule is confirmed by its faulty program and its twin together.
    cases.sort(
        key=lambda case: (
            not case.name.endswith((".Faulty", ".Twin")),
            case.name.split(".")[0],
        )
    )
    unchecked = [(i, replace(case, checker=False)) for i, case in enumerate(cases)]
    return unchecked + [(i * 4, case) for i, case in enumerate(cases)]


def run_case(case: Case, budget: Budget) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder, "report.xml")
        command = [str(case.program), *case.flags(), f"--gtest_output=xml:{xml}"]
        result = execute(command, budget, variables=environment(case.mode))
        try:
            tests = ElementTree.parse(xml).findall(".//testcase[@status='run']")
        except (OSError, ElementTree.ParseError):
            tests = []

    if result.status == 0 and len(tests) == 1:
        if tests[0].get("result") == "completed":
            return Outcome("passed", output=result.output)
        skip = tests[0].find("skipped")
        reason = "" if skip is None else skip.get("message", "")
        # GoogleTest puts the file and the line first.
        return Outcome("skipped", re.sub(r"\A.*:\d+\n", "", reason).strip())
    failures = "\n".join(x.text or "" for test in tests for x in test.iter("failure"))
    if cause := re.search(r"^\[lockstep\] ([a-z-]+): (.*)", failures, re.MULTILINE):
        return Outcome(cause[1], cause[2], result.output)
    sentence = f"the program ran {len(tests)} cases, and exited with {result.status}"
    return Outcome("error", sentence, result.output)
