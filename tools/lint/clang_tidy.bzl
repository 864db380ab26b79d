"""Runs clang-tidy as one cached action for each translation unit."""

visibility("private")

def _compiler_flags(context, local_defines, toolchain):
    return [
        "-std=c++20",
        "--target=x86_64-conda-linux-gnu",
        "--gcc-toolchain=" + toolchain,
        "--sysroot=%s/x86_64-conda-linux-gnu/sysroot" % toolchain,
    ] + [
        flag + value
        for flag, values in [
            ("-D", depset(local_defines, transitive = [context.defines])),
            ("-I", context.includes),
            ("-iquote", context.quote_includes),
            ("-isystem", context.system_includes),
        ]
        for value in values.to_list()
    ]

# Debian's rules_cc is too old to load CcInfo from.
# buildifier: disable=native-cc-info
# buildifier: disable=native-cc-common
def _clang_tidy_impl(target, ctx):
    if CcInfo not in target:
        return []
    hidden = [dep[CcInfo].compilation_context for dep in getattr(ctx.rule.attr, "implementation_deps", [])]
    context = cc_common.merge_compilation_contexts(compilation_contexts = [target[CcInfo].compilation_context] + hidden)
    sources = getattr(ctx.rule.files, "srcs", [])
    checks = []
    if ctx.attr.each_source:
        # The ordinary run has covered all but whether the sources of a unity
        # build compile by themselves, and the checks that look only at a main file.
        sources = [file for dep in hidden for file in dep.direct_textual_headers]
        checks = ["--checks=-*,misc-unused-*"]
    marks = []
    for source in sources:
        if source.extension != "cc":
            continue
        mark = ctx.actions.declare_file("%s.tidy/%s.ok" % (ctx.label.name, source.short_path))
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
            ] + checks + [source.path, "--"] + _compiler_flags(context, ctx.rule.attr.local_defines, ctx.attr.toolchain_prefix),
            mnemonic = "ClangTidy",
            progress_message = "clang-tidy %s" % source.short_path,
            use_default_shell_env = True,
        )
        marks.append(mark)
    return [OutputGroupInfo(clang_tidy = depset(marks))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attrs = {
        "each_source": attr.bool(doc = "Whether to check each source of a unity build by itself."),
        "lint_prefix": attr.string(doc = "Where clang-tidy is installed.", mandatory = True),
        "toolchain_prefix": attr.string(doc = "Where the compiler is installed.", mandatory = True),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
    },
)
