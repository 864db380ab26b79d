"""How the suites are built. Each is one program, so that LibTorch's templates are instantiated once for it."""

load("//framework:defs.bzl", "dist_cc_test")
load("//framework/internal:build.bzl", "library_copts", "stack_copts", "unity_library")

visibility("//suites/...")

def suite_library(name, **kwargs):
    """A `unity_library` of test code that includes "lockstep/torch.h"."""
    unity_library(name = name, copts = library_copts() + stack_copts(), header = "torch", testonly = True, **kwargs)

def suite_test(name, srcs, deps, hdrs = [], also_on_nccl = False, **kwargs):
    """A `dist_cc_test` whose sources are the `suite_library` named `<name>_cases`.

    Args:
      name: The target's name.
      srcs: As for `cc_library`.
      deps: As for `cc_library`.
      hdrs: As for `cc_library`.
      also_on_nccl: Whether to add `<name>_on_nccl`, which runs the same tests on nccl_on_cpu.
      **kwargs: Passed to `dist_cc_test`.
    """
    suite_library(
        name = name + "_cases",
        srcs = srcs,
        hdrs = hdrs,
        deps = deps + ["//framework:torch"],
        alwayslink = True,
    )
    dist_cc_test(name = name, deps = [name + "_cases"], **kwargs)
    if also_on_nccl:
        dist_cc_test(
            name = name + "_on_nccl",
            deps = [name + "_cases"],
            **(kwargs | {"args": ["--lockstep_backend=nccl_on_cpu"], "gpus": 0})
        )
