"""Writes compile_commands.json, for clangd and its like. Arguments go to Bazel."""

import json
import subprocess
import sys
from pathlib import Path

# Clang refuses it.
GCC_ONLY = "-fno-canonical-system-headers"


def bazel(command: str, *arguments: str) -> str:
    done = subprocess.run(
        ["tools/bazel", command, *arguments],
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        sys.exit(done.returncode)
    return done.stdout


def main() -> None:
    options = sys.argv[1:]
    # Unlike //..., a query also finds the programs that are tagged manual.
    targets = bazel("query", 'kind("cc_(library|binary|test)", //...)').split()
    # Compiles nothing, but makes the links through which headers are included.
    headers = "--output_groups=compilation_prerequisites_INTERNAL_"
    bazel("build", headers, "--show_result=0", *options, *targets)
    query = f'mnemonic("CppCompile", set({" ".join(targets)}))'
    actions = json.loads(bazel("aquery", "--output=jsonproto", *options, query))
    root = bazel("info", *options, "execution_root").strip()

    entries = {}
    for action in actions["actions"]:
        arguments = [word for word in action["arguments"] if word != GCC_ONLY]
        at = arguments.index("-c") + 1
        # Editors open a file in the checkout, not through Bazel's link to it.
        if Path(arguments[at]).exists():
            arguments[at] = str(Path(arguments[at]).absolute())
        file = arguments[at]
        entries[file] = {"directory": root, "file": file, "arguments": arguments}
    Path("compile_commands.json").write_text(json.dumps([*entries.values()], indent=1))
    print(f"Wrote compile_commands.json, with {len(entries)} files.")


if __name__ == "__main__":
    main()
