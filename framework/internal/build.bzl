"""How Lockstep's own sources are built. Users' targets get none of these flags."""

load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load(":unity.bzl", "unity_source")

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

def lockstep_library(name, srcs = [], implementation_deps = [], optimize = False, testonly = None, **kwargs):
    """A library under //framework whose headers are included as "lockstep/...".

    Its sources are compiled as one translation unit, so two of them cannot
    give one name to different things, even in an unnamed namespace.

    CMake reads these calls too (cmake/libraries.cmake), so write their lists out.

    Args:
      name: The target's name.
      srcs: As for `cc_library`.
      implementation_deps: As for `cc_library`.
      optimize: Whether it runs in every collective call, and so is optimized in any build mode but `dbg`.
      testonly: As for `cc_library`.
      **kwargs: Passed to `cc_library`.
    """
    if len(srcs) > 1:
        private = {"testonly": testonly, "visibility": ["//visibility:private"]}
        unity_source(name = name + "_unity", srcs = srcs, **private)
        cc_library(name = name + "_sources", textual_hdrs = srcs, **private)
        srcs = [name + "_unity"]
        implementation_deps = implementation_deps + [name + "_sources"]
    cc_library(
        name = name,
        srcs = srcs,
        copts = library_copts() + select({
            Label("//framework/internal:debug_build"): [],
            "//conditions:default": ["-O1"] if optimize else [],
        }),
        implementation_deps = implementation_deps,
        include_prefix = "lockstep",
        linkstatic = True,
        strip_include_prefix = "/framework",
        testonly = testonly,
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
