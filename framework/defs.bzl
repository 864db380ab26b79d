"""The Bazel rule for distributed tests."""

load("@rules_cc//cc:defs.bzl", "cc_test")
load("//framework/internal:build.bzl", "stack_copts")
load("//framework/internal/precompiled:rules.bzl", "header_label", "precompiled_header_if_safe", "using")

# The attributes of a test that affect its compilation, or whether it is built.
_COMPILE_ATTRIBUTES = [
    "compatible_with",
    "copts",
    "defines",
    "deps",
    "features",
    "includes",
    "local_defines",
    "restricted_to",
    "srcs",
    "target_compatible_with",
]

# These say which GPUs a test may use. Bazel hides them unless a test asks for them.
_GPU_VARIABLES = ["CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES"]

def dist_cc_test(name, torch = True, cpus = 2, gpus = 0, standalone = False, copts = [], deps = [], tags = [], **kwargs):
    """A `cc_test` that brings Lockstep, GoogleTest, gMock, Abseil, LibTorch and a `main`.

    A `main` in `srcs` or `deps` takes the place of ours, and must call
    `lockstep::Init`.

    With GCC, the headers of gMock and LibTorch are precompiled, wherever that
    only changes the order of includes. `features = ["-lockstep_precompiled_header"]`
    turns this off.

    The test inherits CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER from your shell,
    unless `env` is a dictionary that sets them.

    Args:
      name: The target's name.
      torch: False leaves LibTorch out. Include "lockstep/lockstep.h" then.
      cpus: How many cores Bazel sets aside for the test. Give the largest world
        size, times the threads per rank, if the ranks keep their cores busy.
      gpus: The most GPUs that one of its tests needs. Sets the tags `gpu` and
        `gpus:N`, and makes no test skip.
      standalone: Whether it has tests that require `Standalone()`. Sets the tag
        `standalone`.
      copts: As for `cc_test`.
      deps: As for `cc_test`.
      tags: As for `cc_test`. A `cpu:N` among them wins over `cpus`. The
        tag `lockstep` is always set.
      **kwargs: Passed to `cc_test`.
    """
    if type(cpus) != "int" or cpus < 1:
        fail("dist_cc_test %s: cpus is %r, and must be a whole number from 1 up." % (name, cpus))
    if type(gpus) != "int" or gpus < 0:
        fail("dist_cc_test %s: gpus is %r, and must be a whole number from 0 up." % (name, gpus))
    for argument, value in {"standalone": standalone, "torch": torch}.items():
        if value not in [True, False, 1, 0]:
            fail("dist_cc_test %s: %s is %r, and must be True or False." % (name, argument, value))

    # As in a rule, None means the default.
    copts, deps, tags = [[] if each == None else each for each in (copts, deps, tags)]
    own_tags = ["lockstep"] + (["gpu", "gpus:%d" % gpus] if gpus else []) + (["standalone"] if standalone else [])
    tags = tags + [tag for tag in own_tags if tag not in tags]
    if not [tag for tag in tags if tag.startswith("cpu:")]:
        tags = tags + ["cpu:%d" % cpus]

    # An inherited variable would win over one in `env`.
    env = kwargs.get("env")
    kwargs["env_inherit"] = (kwargs.get("env_inherit") or []) + [
        variable
        for variable in _GPU_VARIABLES
        if type(env) != "dict" or variable not in env
    ]

    # Every rank of a spawned test loads the program, and one file loads faster.
    kwargs.setdefault("linkstatic", True)
    kwargs["copts"] = stack_copts() + copts
    kwargs["deps"] = deps + [Label("//framework/internal:torch_test" if torch else "//framework/internal:plain_test")]
    precompiled_header_if_safe(
        name = name + "_lockstep_header",
        header = header_label("torch" if torch else "plain"),
        tags = ["manual"],
        testonly = True,
        visibility = ["//visibility:private"],
        **{key: kwargs[key] for key in _COMPILE_ATTRIBUTES if key in kwargs}
    )
    cc_test(name = name, tags = tags, **using(":%s_lockstep_header" % name, kwargs))
