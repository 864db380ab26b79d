"""For tests of compile errors."""

visibility("//...")

# Debian's rules_cc is too old to load these from.
# buildifier: disable=native-cc-info
# buildifier: disable=native-cc-common
def _compiler_output_impl(ctx):
    toolchain = ctx.attr._toolchain[cc_common.CcToolchainInfo]
    context = cc_common.merge_cc_infos(cc_infos = [dep[CcInfo] for dep in ctx.attr.deps]).compilation_context
    arguments = ctx.actions.args()
    arguments.add_all([ctx.outputs.output, toolchain.compiler_executable])
    arguments.add_all(context.defines, before_each = "-D")
    arguments.add_all(context.includes, before_each = "-I")
    arguments.add_all(context.quote_includes, before_each = "-iquote")
    arguments.add_all(context.system_includes, before_each = "-isystem")
    arguments.add_all(["-std=c++20", "-fsyntax-only", "-fno-diagnostics-show-caret", "-xc++", ctx.file.src])
    ctx.actions.run_shell(
        inputs = depset([ctx.file.src], transitive = [context.headers, toolchain.all_files]),
        outputs = [ctx.outputs.output],
        command = 'output=$1; shift; "$@" >"$output" 2>&1 || true',
        arguments = [arguments],
        mnemonic = "CompilerOutput",
        use_default_shell_env = True,
    )

compiler_output = rule(
    doc = "Compiles `src`, which may fail, and keeps what the compiler says in `<name>.txt`.",
    implementation = _compiler_output_impl,
    attrs = {
        "deps": attr.label_list(doc = "As for `cc_library`."),
        "src": attr.label(doc = "C++ source.", allow_single_file = True, mandatory = True),
        "_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
    outputs = {"output": "%{name}.txt"},
)
