"""What the benchmark measures, and the targets that it holds the figures against."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import builds
from measure import Workload, compile_time

ours = partial(Workload, "workloads")
plain = partial(Workload, "plain_workloads")
peer = partial(Workload, "peers.py")
UNCHECKED = {"LOCKSTEP_CHECK": "off"}
DETAIL = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}


@dataclass(frozen=True)
class Figure:
    title: str
    sample: Callable[[], float]
    unit: str = "ms"


@dataclass(frozen=True)
class Target:
    """Limits `figure`, or its ratio to `base`. Without a limit, it is only shown."""

    figure: Figure
    base: Figure | None = None
    at_most: float | None = None
    times_less: float | None = None


def failure(name: str, kind: str) -> Target:
    workload = ours(name, 3, kind)
    return Target(
        Figure(f"A whole test that ends in: {kind}", workload.slowest_case), at_most=450
    )


def tenfold(name: str, title: str, size: int) -> Target:
    """Ten times the work may take at most 12 times as long."""

    def figure(count: int) -> Figure:
        workload = ours(name, 5, variables={"BENCHMARK_SIZE": str(count)})
        return Figure(title.format(count), workload.figure)

    return Target(figure(10 * size), figure(size), at_most=12)


on_2 = Figure("One more test of 2 ranks", ours("On2", 200).per_case)
whole = Figure("200 such tests, whole process", ours("On2", 200).whole)
small = Figure("2,000 small allreduces", ours("SmallCalls", 5).figure)
fabric = Figure("Fabric's ddp_spawn", peer("Fabric", 2).per_later_case)
unit = Figure("Compiling only gMock and ProcessGroup.hpp", builds.unit, "s")

# Building //suites/... took this many units in release 0.1.0.
SUITES_IN_FIRST_RELEASE = 90

# By the names that select them on the command line.
TARGETS: dict[str, list[Target]] = {
    "test": [
        Target(
            on_2,
            Figure("MultiProcessTestCase", peer("On2", 2).per_later_case),
            times_less=300,
        ),
        Target(
            on_2,
            Figure("Forking and reaping 2", ours("Fork2", 200).per_case),
            at_most=2.5,
        ),
        Target(
            on_2,
            Figure(
                "The same from a packed heap", ours("PackedFork2", 200).per_later_case
            ),
        ),
        Target(
            Figure("One more test among 2,000", ours("On2", 2000).per_case),
            on_2,
            at_most=1.1,
        ),
    ],
    "nccl-on-cpu": [
        Target(
            Figure(
                "One more test of 2 ranks on nccl_on_cpu", ours("OnNccl2", 200).per_case
            ),
            on_2,
            at_most=1.3,
        )
    ],
    "whole": [
        Target(
            whole,
            Figure("MultiProcContinuousTest", peer("Continuous", 200).whole),
            times_less=3,
        ),
        Target(
            whole,
            Figure("MultiThreadedTestCase", peer("Threaded", 200).whole),
            times_less=1.7,
        ),
    ],
    "eight": [
        Target(
            Figure("One more test of 8 ranks", ours("On8", 30).per_case),
            Figure("MultiProcessTestCase", peer("On8", 2).per_later_case),
            times_less=250,
        )
    ],
    "many": [
        Target(
            Figure("64 ranks on Gloo", ours("On64", 3).per_case),
            Figure("Forking and reaping 64", ours("Fork64", 10).per_case),
            at_most=5,
        ),
        Target(
            Figure("256 ranks without LibTorch", plain("On256", 5).per_case),
            Figure("Forking and reaping 256", plain("Fork256", 10).per_case),
            at_most=3,
        ),
    ],
    "launch": [
        Target(
            Figure("A launch by spawn", ours("Spawn", 4).per_case), fabric, times_less=5
        ),
        Target(
            Figure("A launch by fork server", ours("ForkServer", 51).per_later_case),
            fabric,
            times_less=100,
        ),
    ],
    "small": [
        Target(
            small,
            Figure(
                "With the checker off",
                ours("SmallCalls", 5, variables=UNCHECKED).figure,
            ),
            at_most=1.15,
        ),
        Target(
            small,
            Figure(
                "TORCH_DISTRIBUTED_DEBUG=DETAIL",
                peer("SmallCalls", 1, variables=DETAIL).figure,
            ),
            times_less=3,
        ),
        Target(small, Figure("PyTorch without DETAIL", peer("SmallCalls", 1).figure)),
    ],
    "training": [
        Target(
            Figure("100 DDP steps of small operators", ours("TrainingStep", 3).figure),
            Figure(
                "With the checker off",
                ours("TrainingStep", 3, variables=UNCHECKED).figure,
            ),
            at_most=1.25,
        )
    ],
    "large": [
        Target(
            Figure("5 allreduces of 64 MiB", ours("LargeCalls", 3).figure),
            Figure(
                "With the checker off",
                ours("LargeCalls", 3, variables=UNCHECKED).figure,
            ),
            at_most=2.5,
        )
    ],
    "scaling": [
        tenfold("Slices", "{:,} slices in flight beside a large call", 2000),
        tenfold("Coalesced", "The future of {:,} coalesced tensors", 3000),
        Target(
            Figure(
                "Peak memory of 30 kept works of 32 MiB",
                ours("KeptWorks", 1).largest_figure,
                "MiB",
            ),
            Figure(
                "With the checker off",
                ours("KeptWorks", 1, variables=UNCHECKED).largest_figure,
                "MiB",
            ),
            at_most=1.5,
        ),
    ],
    "failure": [
        failure("Mismatch", "collective-mismatch"),
        failure("Deadlock", "deadlock"),
        failure("Crash", "crash"),
        failure("Assertion", "assertion"),
        failure("Exception", "exception"),
    ],
    "memory": [
        Target(
            Figure(
                "Proportional set size of an idle rank",
                ours("Idle", 20).largest_figure,
                "MiB",
            ),
            Figure("MultiProcessTestCase", peer("Idle", 1).figure, "MiB"),
            times_less=5,
        )
    ],
    "skip": [
        Target(
            Figure(
                "Forks for 200 skipped tests",
                ours("Skipped", 200, "SKIPPED").figure,
                "forks",
            ),
            at_most=0,
        )
    ],
    "compile": [
        Target(
            Figure("Compiling a one-test file", partial(compile_time, "one_test")),
            Figure("Without Lockstep", partial(compile_time, "one_bare_test")),
            at_most=1.15,
        )
    ],
    "first-test": [
        Target(
            Figure(
                "The primer's first test, with an empty build cache",
                builds.first_test,
                "s",
            ),
            unit,
            at_most=12,
        )
    ],
    "edit": [
        Target(
            Figure(f"From an edit to the verdict, under {tool}", sample, "s"),
            unit,
            at_most=0.5,
        )
        for tool, sample in [
            ("Bazel", builds.edit_under_bazel),
            ("CMake", builds.edit_under_cmake),
        ]
    ],
    "suites": [
        Target(
            Figure(
                "Building //suites/..., with an empty build cache",
                builds.all_suites,
                "s",
            ),
            unit,
            at_most=round(SUITES_IN_FIRST_RELEASE / 3, 1),
        )
    ],
}
