"""Writes compile_commands.json, for clangd and its like. Arguments go to Bazel."""

import json
import re
import sys
from pathlib import Path

from run_bazel import bazel

# Clang refuses it.
GCC_ONLY = "-fno-canonical-system-headers"


def sources_in(source: str, root: Path) -> list[str]:
    """Returns the files that a unity source includes, or else the source itself."""
    if not source.endswith("_unity.cc"):
        return [source]
    return re.findall('"(.*)"', (root / source).read_text())


def main() -> None:
    options = ["--features=-lockstep_precompiled_header", *sys.argv[1:]]
    # Unlike //..., a query also finds the programs that are tagged manual.
    targets = bazel("query", 'kind("cc_(library|binary|test)", //...)').split()
    # Compiles nothing, but makes the links through which headers are included.
    headers = "--output_groups=compilation_prerequisites_INTERNAL_"
    bazel("build", headers, "--show_result=0", *options, *targets)
    query = f'mnemonic("CppCompile", set({" ".join(targets)}))'
    actions = json.loads(bazel("aquery", "--output=jsonproto", *options, query))
    root = Path(bazel("info", *options, "execution_root").strip())

    entries = {}
    for action in actions["actions"]:
        # The response file of the precompiled header is empty here.
        arguments = [
            word
            for word in action["arguments"]
            if word != GCC_ONLY and not word.startswith("@")
        ]
        at = arguments.index("-c") + 1
        for source in sources_in(arguments[at], root):
            # Editors open a file in the checkout, not through Bazel's link to it.
            file = str(Path(source).absolute()) if Path(source).exists() else source
            entries[file] = {
                "directory": str(root),
                "file": file,
                "arguments": [*arguments[:at], file, *arguments[at + 1 :]],
            }
    Path("compile_commands.json").write_text(json.dumps([*entries.values()], indent=1))
    print(f"Wrote compile_commands.json, with {len(entries)} files.")


if __name__ == "__main__":
    main()
