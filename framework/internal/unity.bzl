"""Compiles the sources of a library as one translation unit (a unity build).

Most of the time of a compilation goes into parsing headers and instantiating
their templates. A unity build spends that time once for the whole library.
"""

visibility("//...")

def write_unity_source(ctx, name, sources):
    """Declares and returns a file that includes each of the `sources`, which so keep their names and lines."""
    file = ctx.actions.declare_file(name)
    ctx.actions.write(file, "".join(['#include "%s"  // NOLINT\n' % source.path for source in sources]))
    return file

def _unity_source_impl(ctx):
    return [DefaultInfo(files = depset([write_unity_source(ctx, ctx.label.name + ".cc", ctx.files.srcs)]))]

unity_source = rule(
    doc = "A source file that includes all of `srcs`.",
    implementation = _unity_source_impl,
    attrs = {"srcs": attr.label_list(allow_files = [".cc"])},
)
