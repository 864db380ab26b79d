"""How Lockstep's own sources are built. Users' targets get none of these flags."""

load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//framework/internal/precompiled:rules.bzl", "header_label", "using")
load(":unity.bzl", "unity_source")

visibility("//...")

COPTS = [
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    "-Werror",
]

def _in_another_project():
    return native.repository_name() != "@"

def library_copts():
    """`COPTS` here. In another project, a compiler that we have not seen must not fail on a warning."""
    return ["-std=c++20"] if _in_another_project() else COPTS

def stack_copts():
    """The flags by which stacks show every caller, with file and line, in any build mode."""
    return ["-fno-optimize-sibling-calls"] + select({
        Label("//framework/internal:debug_build"): [],
        "//conditions:default": ["-g1"],
    })

def in_fast_build(copts):
    """Returns flags that apply in Bazel's default build mode, and not in `dbg` or `opt`."""
    return select({Label("//framework/internal:fast_build"): copts, "//conditions:default": []})

def unity_library(name, srcs, copts, header, implementation_deps = [], testonly = None, **kwargs):
    """A `cc_library` whose sources are compiled as one translation unit.

    So two of them cannot give one name to different things, even in an unnamed
    namespace.

    Args:
      name: The target's name.
      srcs: As for `cc_library`, without headers.
      copts: As for `cc_library`.
      header: The name of its precompiled header in //framework/internal/precompiled, or None.
      implementation_deps: As for `cc_library`.
      testonly: As for `cc_library`.
      **kwargs: Passed to `cc_library`.
    """
    if len(srcs) > 1:
        private = {"testonly": testonly, "visibility": ["//visibility:private"]}
        unity_source(name = name + "_unity", srcs = srcs, **private)
        cc_library(name = name + "_sources", textual_hdrs = srcs, **private)
        srcs = [name + "_unity"]
        implementation_deps = implementation_deps + [name + "_sources"]
    attributes = kwargs | {"copts": copts, "implementation_deps": implementation_deps}
    if srcs and header:
        attributes = using(header_label(header), attributes, "implementation_deps")
    cc_library(name = name, srcs = srcs, linkstatic = True, testonly = testonly, **attributes)

def lockstep_library(name, srcs = [], deps = [], optimize = False, **kwargs):
    """A `unity_library` under //framework whose headers are included as "lockstep/...".

    CMake reads these calls too (cmake/libraries.cmake), so write their lists out.

    Args:
      name: The target's name.
      srcs: As for `cc_library`.
      deps: As for `cc_library`. Those in //third_party select the precompiled header.
      optimize: Whether it runs in every collective call, and so is optimized in Bazel's default build mode too.
      **kwargs: Passed to `unity_library`.
    """

    # GCC refuses a header that was precompiled at another level of optimization.
    # -Og compiles as quickly as -O0, but LibTorch's header is shared with tests.
    if optimize:
        header, level = None, ["-O1"]
    elif "//third_party:libtorch" in deps or "//third_party:gloo" in deps:
        header, level = "torch", []
    else:
        header, level = "library", ["-Og"]

    # Another project gets our headers as system headers, so that its choice of
    # warnings does not apply to them. Bazel links them into this folder.
    if _in_another_project() and kwargs.get("hdrs"):
        kwargs |= {"features": ["system_include_paths"], "includes": ["_virtual_includes/" + name]}
    unity_library(
        name = name,
        srcs = srcs,
        copts = library_copts() + in_fast_build(level),
        header = header,
        include_prefix = "lockstep",
        strip_include_prefix = "/framework",
        deps = deps,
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
    attributes = kwargs | {
        "copts": COPTS + stack_copts(),
        "deps": deps + [Label("//third_party:abseil"), Label("//third_party:googletest_main")],
    }
    header = "torch" if "//third_party:libtorch" in deps else "plain"
    cc_test(name = name, srcs = [name + ".cc"], size = size, **using(header_label(header), attributes))
