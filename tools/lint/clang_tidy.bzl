"""Runs clang-tidy as one cached action for each translation unit.

Most of its time would go into parsing gMock and LibTorch. So a target that GCC
compiles with a precompiled header is checked with Clang's form of that header.
"""

visibility("private")

# Debian's rules_cc is too old to load CcInfo and cc_common from.
# buildifier: disable=native-cc-info
_CcInfo = CcInfo

# buildifier: disable=native-cc-common
_cc_common = cc_common

_ClangHeaderInfo = provider(
    doc = "A header that Clang has precompiled.",
    fields = {"context": "The compilation context that it needs.", "file": "The precompiled header."},
)

# A precompiled header names its sources by absolute paths, and each action has
# another sandbox. Clang takes its working directory from PWD.
_IN_ANY_SANDBOX = "export PWD=/proc/self/cwd; "

def _compiler_flags(ctx, context):
    toolchain = ctx.attr.toolchain_prefix
    return [
        "-std=c++20",
        "--target=x86_64-conda-linux-gnu",
        "--gcc-toolchain=" + toolchain,
        "--sysroot=%s/x86_64-conda-linux-gnu/sysroot" % toolchain,
    ] + [
        flag + value
        for flag, values in [
            ("-D", depset(getattr(ctx.rule.attr, "local_defines", []), transitive = [context.defines])),
            ("-I", context.includes),
            ("-iquote", context.quote_includes),
            ("-isystem", context.system_includes),
        ]
        for value in values.to_list()
    ]

def _merged(contexts):
    return _cc_common.merge_compilation_contexts(compilation_contexts = contexts)

def _contexts_of(targets):
    return [target[_CcInfo].compilation_context for target in targets]

def _precompile(ctx):
    source = ctx.rule.file.header
    context = _merged(_contexts_of(ctx.rule.attr.deps) + [_cc_common.create_compilation_context(headers = depset([source]))])
    file = ctx.actions.declare_file(ctx.label.name + ".tidy/header.pch")
    ctx.actions.run_shell(
        inputs = context.headers,
        outputs = [file],
        command = _IN_ANY_SANDBOX + '"$@"',
        arguments = [ctx.attr.lint_prefix + "/bin/clang++-22", "-w", "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"] +
                    ["-xc++-header", source.path, "-o", file.path] + _compiler_flags(ctx, context),
        mnemonic = "ClangPrecompile",
        use_default_shell_env = True,
    )
    return _ClangHeaderInfo(context = context, file = file)

def _check(ctx, source, context, options, flags, inputs):
    mark = ctx.actions.declare_file("%s.tidy/%s.ok" % (ctx.label.name, source.short_path))
    ctx.actions.run_shell(
        inputs = depset(ctx.rule.files.srcs + inputs + [ctx.file._config], transitive = [context.headers]),
        outputs = [mark],
        # Even when quiet it counts the warnings that it hid, so a pass prints nothing.
        command = _IN_ANY_SANDBOX + 'mark=$1; shift; "$@" >"$mark" 2>&1 || { cat "$mark"; exit 1; }',
        arguments = [mark.path, ctx.attr.lint_prefix + "/bin/clang-tidy", "--quiet", "--config-file=" + ctx.file._config.path] +
                    options + [source.path, "--"] + flags + _compiler_flags(ctx, context),
        mnemonic = "ClangTidy",
        progress_message = "clang-tidy %s" % source.short_path,
        use_default_shell_env = True,
    )
    return mark

def _clang_tidy_impl(target, ctx):
    if ctx.rule.kind == "precompiled_header":
        return [_precompile(ctx)]
    if ctx.rule.kind == "precompiled_header_if_safe":
        return [ctx.rule.attr.header[_ClangHeaderInfo]]
    if _CcInfo not in target:
        return []
    hidden = getattr(ctx.rule.attr, "implementation_deps", [])
    headers = [dep[_ClangHeaderInfo] for dep in getattr(ctx.rule.attr, "deps", []) + hidden if _ClangHeaderInfo in dep]
    contexts = _contexts_of([target] + hidden)
    sources = getattr(ctx.rule.files, "srcs", [])
    options, flags, inputs = [], [], []
    if ctx.attr.each_source:
        # The ordinary run has covered all but whether a source compiles without
        # its unity build and its precompiled header, and the checks that look
        # only at a main file.
        in_unity_build = [file for context in _contexts_of(hidden) for file in context.direct_textual_headers]
        sources = in_unity_build or (sources if headers else [])
        options = ["--checks=-*,misc-unused-*"]
    elif headers:
        contexts.append(headers[0].context)
        flags, inputs = ["-include-pch", headers[0].file.path], [headers[0].file]
    context = _merged(contexts)
    marks = [_check(ctx, source, context, options, flags, inputs) for source in sources if source.extension == "cc"]
    return [OutputGroupInfo(clang_tidy = depset(marks))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attr_aspects = ["deps", "header", "implementation_deps"],
    attrs = {
        "each_source": attr.bool(doc = "Whether to check each source by itself, without a unity build or a precompiled header."),
        "lint_prefix": attr.string(doc = "Where clang-tidy is installed.", mandatory = True),
        "toolchain_prefix": attr.string(doc = "Where the compiler is installed.", mandatory = True),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
    },
)
