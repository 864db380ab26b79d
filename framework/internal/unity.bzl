"""Compiles the sources of a library as one translation unit (a unity build).

Most of the time of a compilation goes into parsing headers and instantiating
their templates. A unity build spends that time once for the whole library.
"""

visibility("//...")

def _unity_source_impl(ctx):
    file = ctx.actions.declare_file(ctx.label.name + ".cc")

    # The compiler searches the root of the library's own repository.
    paths = [source.path.removeprefix(ctx.label.workspace_root + "/") for source in ctx.files.srcs]
    ctx.actions.write(file, "".join(['#include "%s"  // NOLINT\n' % path for path in paths]))
    return [DefaultInfo(files = depset([file]))]

unity_source = rule(
    doc = "A source file that includes all of `srcs`, which so keep their names and lines.",
    implementation = _unity_source_impl,
    attrs = {"srcs": attr.label_list(allow_files = [".cc"])},
)
