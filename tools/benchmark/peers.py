"""The benchmark's tests, in PyTorch's and Lightning's harnesses.

Takes the variables of workloads.h, and prints GoogleTest's lines for each case.
"""

import os
import sys
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

WORKLOAD = os.environ["BENCHMARK_WORKLOAD"]


def note_figure(value: float) -> None:
    with open(os.environ["BENCHMARK_FIGURES"], "a") as figures:
        print(value, file=figures)


def sum_over_ranks() -> None:
    values = torch.ones(4)
    dist.all_reduce(values)
    torch.testing.assert_close(values, torch.full((4,), 1.0 * dist.get_world_size()))


def small_calls() -> None:
    values = torch.zeros(4)
    dist.barrier()
    start = time.monotonic()
    for _ in range(2000):
        dist.all_reduce(values)
    note_figure(1000 * (time.monotonic() - start))


def idle() -> None:
    sum_over_ranks()
    words = Path("/proc/self/smaps_rollup").read_text().split()
    note_figure(int(words[words.index("Pss:") + 1]) / 1024)
    dist.barrier()


def sum_of_module(fabric: Any, module: torch.nn.Module) -> float:
    values = module(torch.ones(4)).detach()
    dist.all_reduce(values)
    return float(values.sum())


def in_processes(ranks: int, body: Callable[[], None]) -> type:
    from torch.testing._internal.common_distributed import MultiProcessTestCase

    class Tests(MultiProcessTestCase):
        world_size = ranks

        def setUp(self) -> None:
            super().setUp()
            self._spawn_processes()

        def body(self) -> None:
            store = dist.FileStore(self.file_name, ranks)
            dist.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=ranks
            )
            body()
            dist.destroy_process_group()

    return Tests


def in_shared_processes() -> type:
    from torch.testing._internal.common_distributed import MultiProcContinuousTest

    class Tests(MultiProcContinuousTest):
        world_size = 2

        @classmethod
        def backend_str(cls) -> str:
            return "gloo"

        def body(self) -> None:
            sum_over_ranks()

    return Tests


def in_threads() -> type:
    from torch.testing._internal.common_distributed import MultiThreadedTestCase

    class Tests(MultiThreadedTestCase):
        world_size = 2

        def setUp(self) -> None:
            super().setUp()
            self._spawn_threads()

        def body(self) -> None:
            sum_over_ranks()

    return Tests


def in_fabric() -> type:
    from lightning.fabric import Fabric

    class Tests(unittest.TestCase):
        def body(self) -> None:
            module = torch.nn.Linear(4, 4)
            fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn")
            self.assertAlmostEqual(
                fabric.launch(sum_of_module, module),
                2 * float(module(torch.ones(4)).detach().sum()),
                places=4,
            )

    return Tests


# Each imports only the harness that it uses, as spawned ranks import it again.
WORKLOADS: dict[str, Callable[[], type]] = {
    "On2": lambda: in_processes(2, sum_over_ranks),
    "On8": lambda: in_processes(8, sum_over_ranks),
    "SmallCalls": lambda: in_processes(2, small_calls),
    "Idle": lambda: in_processes(2, idle),
    "Continuous": in_shared_processes,
    "Threaded": in_threads,
    "Fabric": in_fabric,
}

# Spawned ranks find the class and its tests by name.
Tests: Any = WORKLOADS[WORKLOAD]()
Tests.__qualname__ = "Tests"
for case in range(int(os.environ["BENCHMARK_CASES"])):
    setattr(Tests, f"test_{case}", Tests.body)


class GoogleTestLines(unittest.TestResult):
    def startTest(self, test: unittest.TestCase) -> None:
        super().startTest(test)
        print("[ RUN      ]", test.id(), flush=True)

    def addSuccess(self, test: unittest.TestCase) -> None:
        print("[       OK ]", test.id(), "(passed)", flush=True)


if __name__ == "__main__":
    result = GoogleTestLines()
    unittest.defaultTestLoader.loadTestsFromTestCase(Tests).run(result)
    for _, trouble in result.errors + result.failures:
        print(trouble)
    sys.exit(0 if result.wasSuccessful() else 1)
