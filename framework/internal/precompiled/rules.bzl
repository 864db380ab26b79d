"""Precompiled headers for Bazel, which has none of its own. bazel_action.sh does the work.

A target that uses one reads its flags from a response file. The file leaves the
header out where it does not apply, and the target is then compiled as usual.
"""

# The rules_cc of Bazel 7 and of Debian have these only in defs.bzl.
# buildifier: disable=native-cc-common
# buildifier: disable=native-cc-info
load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_common")

visibility("//...")

_PrecompiledInfo = provider(
    doc = "A precompiled header.",
    fields = {
        "fingerprint": "The file that tells with which flags and headers it was made.",
        "flags": "The response file that makes the compiler use it.",
        "header": "Its source.",
        "inputs": "What a compilation that uses it reads.",
    },
)

_CPP_EXTENSIONS = ["cc", "cpp", "cxx", "c++", "C"]
_HEADER_EXTENSIONS = ["h", "hh", "hpp", "hxx", "inc", "inl", "H"]

_COMMON_ATTRIBUTES = {
    "copts": attr.string_list(doc = "As for `cc_library`."),
    "deps": attr.label_list(doc = "As for `cc_library`.", allow_files = True),
    "_script": attr.label(default = ":bazel_action.sh", allow_single_file = True),
    "_script_data": attr.label(default = ":script_data"),
    "_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
}

def _is_enabled(ctx):
    return not ctx.configuration.coverage_enabled and "lockstep_precompiled_header" not in ctx.disabled_features

def _context_of(deps):
    return cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in deps if CcInfo in dep],
    )

def _run(ctx, mnemonic, arguments, inputs, outputs, context, defines = []):
    """Runs bazel_action.sh with `arguments`, followed by the command by which Bazel would compile."""
    toolchain = ctx.attr._toolchain[cc_common.CcToolchainInfo]
    options = ctx.fragments.cpp
    features = cc_common.configure_features(
        ctx = ctx,
        cc_toolchain = toolchain,
        requested_features = ctx.features,
        unsupported_features = ctx.disabled_features,
    )
    repository = ctx.label.workspace_root
    own_roots = [repository or ".", ctx.bin_dir.path + ("/" + repository if repository else "")]
    variables = cc_common.create_compile_variables(
        cc_toolchain = toolchain,
        feature_configuration = features,
        user_compile_flags = options.copts + options.cxxopts + [word for copt in ctx.attr.copts for word in ctx.tokenize(copt)],
        include_directories = context.includes,
        quote_include_directories = depset(own_roots, transitive = [context.quote_includes]),
        system_include_directories = depset(transitive = [context.system_includes, context.external_includes]),
        preprocessor_defines = depset(context.defines.to_list() + defines),
        use_pic = ctx.var["COMPILATION_MODE"] != "opt" and toolchain.needs_pic_for_dynamic_libraries(feature_configuration = features),
    )
    action = {"action_name": "c++-compile", "feature_configuration": features}
    ctx.actions.run(
        executable = ctx.file._script,
        tools = ctx.files._script_data,
        arguments = arguments + [cc_common.get_tool_for_action(**action)] +
                    cc_common.get_memory_inefficient_command_line(variables = variables, **action),
        inputs = depset(inputs, transitive = [context.headers, toolchain.all_files]),
        outputs = outputs,
        env = cc_common.get_environment_variables(variables = variables, **action),
        use_default_shell_env = True,
        mnemonic = mnemonic,
    )

def _providers(flags, inputs = [], context = None):
    contexts = [cc_common.create_compilation_context(headers = depset([flags] + inputs))] + ([context] if context else [])

    # Bazel splits copts as a shell would.
    flag = "@" + flags.path.replace("$", "$$")
    if [character for character in " '\"".elems() if character in flag]:
        flag = "'%s'" % flag.replace("'", "'\\''")
    return [
        CcInfo(compilation_context = cc_common.merge_compilation_contexts(compilation_contexts = contexts)),
        platform_common.TemplateVariableInfo({"LOCKSTEP_PRECOMPILED_HEADER": flag}),
    ]

def _without_header(ctx):
    flags = ctx.actions.declare_file(ctx.label.name + ".flags")
    ctx.actions.write(flags, "")
    return _providers(flags)

def _precompiled_header_impl(ctx):
    if not _is_enabled(ctx):
        return _without_header(ctx)
    flags, fingerprint, copy, gch = [
        ctx.actions.declare_file(ctx.label.name + "/" + name)
        for name in ["flags", "fingerprint", "lockstep_precompiled.h", "lockstep_precompiled.h.gch"]
    ]
    header = ctx.file.header
    context = _context_of(ctx.attr.deps)
    _run(ctx, "PrecompileHeader", ["bazel_precompile", header.path, flags.dirname], [header], [flags, fingerprint, copy, gch], context)
    inputs = [copy, gch]
    return _providers(flags, inputs, context) + [
        _PrecompiledInfo(fingerprint = fingerprint, flags = flags, header = header, inputs = inputs),
    ]

precompiled_header = rule(
    doc = "Precompiles `header`. A target that is `using` it gets it whatever its sources include, and links none of `deps`.",
    implementation = _precompiled_header_impl,
    attrs = _COMMON_ATTRIBUTES | {"header": attr.label(allow_single_file = [".h"], mandatory = True)},
    fragments = ["cpp"],
)

def _precompiled_header_if_safe_impl(ctx):
    sources = [file for file in ctx.files.srcs if file.extension not in _HEADER_EXTENSIONS]
    defines = ctx.attr.defines + ctx.attr.local_defines
    if (
        not _is_enabled(ctx) or _PrecompiledInfo not in ctx.attr.header or not sources or ctx.attr.includes or
        "no_copts_tokenization" in ctx.features or
        [file for file in sources if file.extension not in _CPP_EXTENSIONS or file.is_directory] or
        # Only the target itself can expand its variables.
        [option for option in ctx.attr.copts + defines if "$" in option]
    ):
        return _without_header(ctx)

    # The check reads only the includes, so an edit below them does not repeat it.
    precompiled = ctx.attr.header[_PrecompiledInfo]
    inputs = [precompiled.header, precompiled.flags, precompiled.fingerprint]
    inputs += [file for file in ctx.files.srcs if file.extension in _HEADER_EXTENSIONS]
    flags = ctx.actions.declare_file(ctx.label.name + "/flags")
    decision = ctx.actions.declare_file(ctx.label.name + "/flags.h")
    arguments = ["bazel_check", flags.path, precompiled.header.path, precompiled.flags.dirname]
    for index, source in enumerate(sources):
        includes = ctx.actions.declare_file("%s/includes_%d" % (ctx.label.name, index))
        ctx.actions.run(
            executable = ctx.file._script,
            tools = ctx.files._script_data,
            arguments = ["bazel_leading_includes", source.path, includes.path],
            inputs = [source],
            outputs = [includes],
            use_default_shell_env = True,
            mnemonic = "LeadingIncludes",
        )
        inputs.append(includes)
        arguments += [includes.path, source.path]
    words = [word for define in defines for word in ctx.tokenize(define)]
    _run(ctx, "CheckPrecompiledHeader", arguments + ["--"], inputs, [flags, decision], _context_of(ctx.attr.deps), words)
    return _providers(flags, precompiled.inputs + [decision])

precompiled_header_if_safe = rule(
    doc = "Stands for `header` if, for a target with the other attributes, that changes only the order of includes.",
    implementation = _precompiled_header_if_safe_impl,
    attrs = _COMMON_ATTRIBUTES | {
        "defines": attr.string_list(),
        "header": attr.label(doc = "A `precompiled_header`.", mandatory = True),
        "includes": attr.string_list(),
        "local_defines": attr.string_list(),
        "srcs": attr.label_list(allow_files = True),
    },
    fragments = ["cpp"],
)

def header_label(name):
    """Returns the label of the `precompiled_header` that this package has for `<name>.h`."""
    return Label(":" + name)

def using(header, attributes, deps = "deps"):
    """Returns the `attributes` of a C++ target, changed so that it uses a precompiled header.

    Args:
      header: A `precompiled_header` or a `precompiled_header_if_safe`.
      attributes: A dictionary.
      deps: The attribute through which the target depends on `header`.

    Returns:
      A new dictionary.
    """
    additions = {"copts": ["$(LOCKSTEP_PRECOMPILED_HEADER)"], "toolchains": [header], deps: [header]}
    result = dict(attributes)
    for name, addition in additions.items():
        given = attributes.get(name) or []
        result[name] = (list(given) if type(given) == "tuple" else given) + addition
    return result
