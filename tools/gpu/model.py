"""Compares what a program did on real NCCL with its verdict on nccl_on_cpu."""

import functools
import re
import time
from dataclasses import dataclass, replace
from enum import Enum

from cases import Case, Outcome, run_case
from commands import Budget, OutOfTime

# A race may leave no trace, so real NCCL can neither confirm nor refute these.
RACES = {"buffer-race", "unwaited-work"}

# How a failure that the checker predicts shows while the checker is off.
SYMPTOMS = {
    "collective-mismatch": "assertion",
    "deadlock": "timeout",
    "strided-tensor": "assertion",
}


class Status(Enum):
    """The values are the words of the report."""

    PASSED = "passed"
    FAILED = "FAILED"
    AGREES = "as predicted"
    DIFFERS = "NOT AS PREDICTED"
    # The model says that the program may hang, and it has not.
    UNCONFIRMED = "unconfirmed"
    SKIPPED = "skipped"
    # It was running when the budget ended.
    STOPPED = "stopped"
    NOT_REACHED = "not reached"


@dataclass(frozen=True)
class Result:
    status: Status
    outcome: Outcome
    prediction: Outcome | None = None


def thrown(outcome: Outcome) -> list[str]:
    return re.findall(r" threw (\S+)", outcome.sentence)


def compare(prediction: Outcome, real: Outcome, checker: bool) -> Status:
    # Ranks that never got to the program say nothing about it.
    if prediction.verdict in ("error", "timeout") or "start-up" in real.sentence:
        return Status.FAILED
    expected = prediction.verdict
    if not checker:
        if real.verdict == "passed" and " may hang " in prediction.sentence:
            return Status.UNCONFIRMED
        expected = SYMPTOMS.get(expected, expected)
    agrees = real.verdict == expected and thrown(real) == thrown(prediction)
    return Status.AGREES if agrees else Status.DIFFERS


def confirmed_rules(results: dict[Case, Result]) -> list[str]:
    """A failure confirms a rule only if the twin has passed on the same machine."""
    agreed = [
        (case.name, case.mode)
        for case, result in results.items()
        if result.status is Status.AGREES and not case.checker
    ]
    return [
        f"{name.removesuffix('.Faulty')} ({mode})"
        for name, mode in agreed
        if name.endswith(".Faulty")
        and (name.removesuffix("Faulty") + "Twin", mode) in agreed
    ]


@functools.cache
def predicted(on_cpu: Case, budget: Budget) -> Outcome:
    """A program runs with the checker on and off, and has one prediction for both."""
    return run_case(on_cpu, budget)


def result_of(case: Case, budget: Budget) -> Result:
    """Runs the case, and for a program of NCCL's rules also the model."""
    prediction = None
    if case.mode:
        on_cpu = replace(case, backend="nccl_on_cpu", checker=True)
        prediction = predicted(on_cpu, budget)
        if prediction.verdict in RACES:
            reason = "it has a race, which real NCCL need not show"
            return Result(Status.SKIPPED, Outcome("skipped", reason))
    if budget.is_over():
        raise OutOfTime()
    start = time.monotonic()
    try:
        outcome = run_case(case, budget)
    except OutOfTime as stopped:
        sentence = f"it had run for {time.monotonic() - start:.0f} s"
        return Result(Status.STOPPED, Outcome("stopped", sentence, stopped.output))
    if outcome.verdict == "skipped":
        return Result(Status.SKIPPED, outcome)
    if prediction is not None:
        return Result(compare(prediction, outcome, case.checker), outcome, prediction)
    return Result(
        Status.PASSED if outcome.verdict == "passed" else Status.FAILED, outcome
    )
