"""Runs clang-tidy as one cached action for each source file."""

visibility("private")

def _compiler_flags(context, toolchain):
    return [
        "-std=c++20",
        "--target=x86_64-conda-linux-gnu",
        "--gcc-toolchain=" + toolchain,
        "--sysroot=%s/x86_64-conda-linux-gnu/sysroot" % toolchain,
    ] + [
        flag + value
        for flag, values in [
            ("-D", context.defines),
            ("-I", context.includes),
            ("-iquote", context.quote_includes),
            ("-isystem", context.system_includes),
        ]
        for value in values.to_list()
    ]

# Debian's rules_cc is too old to load CcInfo from.
# buildifier: disable=native-cc-info
def _clang_tidy_impl(target, ctx):
    if CcInfo not in target:
        return []
    context = target[CcInfo].compilation_context
    marks = []
    for source in getattr(ctx.rule.files, "srcs", []):
        if source.extension != "cc":
            continue
        mark = ctx.actions.declare_file("%s.tidy/%s.ok" % (ctx.label.name, source.basename))
        ctx.actions.run_shell(
            inputs = depset(ctx.rule.files.srcs + [ctx.file._config], transitive = [context.headers]),
            outputs = [mark],
            # Even when quiet it counts the warnings that it hid, so a pass prints nothing.
            command = 'mark=$1; shift; "$@" >"$mark" 2>&1 || { cat "$mark"; exit 1; }',
            arguments = [
                mark.path,
                ctx.attr.lint_prefix + "/bin/clang-tidy",
                "--quiet",
                "--config-file=" + ctx.file._config.path,
                source.path,
                "--",
            ] + _compiler_flags(context, ctx.attr.toolchain_prefix),
            mnemonic = "ClangTidy",
            progress_message = "clang-tidy %s" % source.short_path,
            use_default_shell_env = True,
        )
        marks.append(mark)
    return [OutputGroupInfo(clang_tidy = depset(marks))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attrs = {
        "lint_prefix": attr.string(doc = "Where clang-tidy is installed.", mandatory = True),
        "toolchain_prefix": attr.string(doc = "Where the compiler is installed.", mandatory = True),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
    },
)
