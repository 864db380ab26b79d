"""Writes the report of a run, as plain text."""

import shlex
import textwrap
from collections import Counter

from cases import Case, Outcome
from cmake_build import Build
from model import Result, Status, confirmed_rules

BAD = (Status.FAILED, Status.DIFFERS)
NOT_RUN = (Status.SKIPPED, Status.STOPPED, Status.NOT_REACHED)
MOST_LINES = 80

Results = dict[Case, Result]


def ran(results: Results) -> int:
    return sum(result.status not in NOT_RUN for result in results.values())


def is_success(build: Build, results: Results) -> bool:
    failed = any(result.status in BAD for result in results.values())
    return ran(results) > 0 and not failed and not build.problems


def counts(results: Results) -> str:
    count = Counter(result.status for result in results.values())
    return ", ".join(f"{count[each]} {each.value}" for each in Status if count[each])


def headline(build: Build, results: Results) -> str:
    words = ["PASSED" if is_success(build, results) else "FAILED"]
    words += [sentence.rstrip(".:") for sentence, _ in build.problems[:1]]
    words += [] if ran(results) else ["No case ran on a GPU"]
    words += [f"Cases: {counts(results)}"] if results else []
    return ". ".join(words) + "."


def excerpt(output: str) -> str:
    lines = output.splitlines()
    if len(lines) > MOST_LINES:
        half = MOST_LINES // 2
        lines[half:-half] = [f"({len(lines) - MOST_LINES} lines left out)"]
    return textwrap.indent("\n".join(lines), "    ")


def title(case: Case) -> str:
    settings = [case.backend, case.mode, "" if case.checker else "checker off"]
    shown = ", ".join(filter(None, settings))
    return f"{case.program.name} {case.name}" + (f" ({shown})" if shown else "")


def verdict(outcome: Outcome) -> str:
    return outcome.verdict + (f": {outcome.sentence}" if outcome.sentence else "")


def entry(case: Case, result: Result) -> str:
    lines = [f"{result.status.value}: {title(case)}"]
    if result.prediction:
        lines.append(f"  on nccl_on_cpu: {verdict(result.prediction)}")
        lines.append(f"  on real NCCL:   {verdict(result.outcome)}")
    if result.status in (*BAD, Status.STOPPED):
        lines += [] if result.prediction else [f"  {verdict(result.outcome)}"]
        variable = f"NCCL_RULES_MODE={case.mode} " if case.mode else ""
        command = shlex.join([str(case.program), *case.flags()])
        lines += [f"  rerun: {variable}{command}", excerpt(result.outcome.output)]
    return "\n".join(lines)


def text(build: Build, results: Results, facts: list[str]) -> str:
    def entries(*statuses: Status) -> list[str]:
        return [entry(*item) for item in results.items() if item[1].status in statuses]

    def rules(checker: bool) -> list[str]:
        return [
            entry(case, result)
            for case, result in results.items()
            if case.checker == checker
            and result.status in (Status.UNCONFIRMED, Status.AGREES)
        ]

    by_program: dict[str, Results] = {}
    for case, result in results.items():
        by_program.setdefault(case.program.name, {})[case] = result
    reasons = Counter(
        result.outcome.sentence
        for result in results.values()
        if result.status is Status.SKIPPED
    )
    sections = {
        "The run": facts + build.facts,
        "Problems": [f"{words}\n{excerpt(output)}" for words, output in build.problems],
        "Suites": [f"{name}: {counts(own)}" for name, own in by_program.items()],
        "Failures": entries(*BAD),
        "Stopped by the end of the run": entries(Status.STOPPED),
        "Confirmed rules": confirmed_rules(results),
        "NCCL's rules, with the checker off": rules(checker=False),
        "NCCL's rules, as the checker applies them to real NCCL": rules(checker=True),
        "Skipped, by reason": [f"{n}: {why}" for why, n in reasons.most_common()],
        "Passed": entries(Status.PASSED),
    }
    parts = [headline(build, results)]
    parts += [f"== {name}\n" + "\n".join(own) for name, own in sections.items() if own]
    return "\n\n".join(parts) + "\n"
