"""How Lockstep's own sources are built. Users' targets get none of these flags."""

load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

visibility("//...")

COPTS = [
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    "-Werror",
]

def library_copts():
    """`COPTS` here. In another project, a compiler that we have not seen must not fail on a warning."""
    return COPTS if native.repository_name() == "@" else ["-std=c++20"]

def lockstep_library(name, **kwargs):
    """A library under //framework whose headers are included as "lockstep/...".

    CMake reads these calls too (cmake/libraries.cmake), so write their lists out.

    Args:
      name: The target's name.
      **kwargs: Passed to `cc_library`.
    """
    cc_library(
        name = name,
        # The harness runs in every rank of every test, whatever the build mode.
        copts = library_copts() + select({
            Label("//framework/internal:debug_build"): [],
            "//conditions:default": ["-O1"],
        }),
        include_prefix = "lockstep",
        linkstatic = True,
        strip_include_prefix = "/framework",
        **kwargs
    )

def lockstep_unit_test(name, deps, size = "small", **kwargs):
    """A test, in `<name>.cc`, that needs GoogleTest but not the harness.

    Args:
      name: The target's name.
      deps: What it tests.
      size: As for `cc_test`.
      **kwargs: Passed to `cc_test`.
    """
    cc_test(
        name = name,
        srcs = [name + ".cc"],
        copts = COPTS + ["-g1"],
        size = size,
        deps = deps + [
            Label("//third_party:abseil"),
            Label("//third_party:googletest_main"),
        ],
        **kwargs
    )
