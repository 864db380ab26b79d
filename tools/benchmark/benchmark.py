"""Runs Lockstep beside PyTorch's and Lightning's harnesses, and prints a Markdown table.

The figures take turns, so that a change in the machine's load hits all alike. A wrong verdict
ends the run. A missed target shows in the table, and does not change the exit status.
"""

import argparse
import importlib.metadata
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

import builds
from targets import TARGETS, Figure, Target

Samples = Mapping[Figure, Sequence[float]]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values: Sequence[float], unit: str) -> str:
    return f"{number(median(values))}{unit} ({number(min(values))} to {number(max(values))})"


def row(target: Target, samples: Samples) -> list[str]:
    figure, base = target.figure, target.base
    own = samples[figure]
    cells = [figure.title, spread(own, " " + figure.unit)]
    if base is None:
        judged, unit = own, " " + figure.unit
        cells += ["", "", ""]
    else:
        # Of samples that were taken in the same round.
        pairs = zip(own, samples[base], strict=True)
        judged = [b / a if target.times_less else a / b for a, b in pairs]
        unit = "x less" if target.times_less else "x"
        cells += [
            base.title,
            spread(samples[base], " " + base.unit),
            spread(judged, unit),
        ]
    if target.times_less is not None:
        goal = f"at least {target.times_less:g}x less"
        met = median(judged) >= target.times_less
    elif target.at_most is not None:
        goal = f"at most {target.at_most:g}{unit}"
        met = median(judged) <= target.at_most
    else:
        goal, met = "", True
    return [*cells, goal if met else f"**missed**: {goal}"]


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "lightning")
    ]
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'an unknown CPU'}"
    return ", ".join([cores, *versions])


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark/run", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        type=str.lower,
        choices=list(TARGETS),
        help="what to run (default: all but suites, which takes 10 minutes a round)",
    )
    parser.add_argument(
        "--rounds", type=int, default=5, help="samples of each figure (default: 5)"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}, and must be at least 1")

    targets = [
        target
        for part in dict.fromkeys(
            options.parts or (part for part in TARGETS if part != "suites")
        )
        for target in TARGETS[part]
    ]
    samples: dict[Figure, list[float]] = {
        figure: []
        for target in targets
        for figure in (target.figure, target.base)
        if figure
    }
    for turn in range(options.rounds):
        # Neither side of a comparison always runs first.
        for figure in reversed(samples) if turn % 2 else samples:
            samples[figure].append(figure.sample())
            value = f"{number(samples[figure][-1])} {figure.unit}"
            print(
                f"round {turn + 1} of {options.rounds}: {figure.title}: {value}",
                file=sys.stderr,
            )

    print(f"\n{machine()}. Median (least to most) of {options.rounds} rounds.\n")
    head = ["Work", "Lockstep", "Compared with", "Its figure", "Ratio", "Target"]
    for cells in [
        head,
        ["---"] * len(head),
        *(row(target, samples) for target in targets),
    ]:
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    with builds.projects:
        main()
