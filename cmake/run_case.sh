#!/usr/bin/env bash
# Runs one case for CTest, and exits with 0 if it passed, 77 if it skipped, and 1
# otherwise. CMake's own way looks for "SKIPPED" in the output, which a test that
# fails may have printed too.
set -u

report=$(mktemp) || exit 1
trap 'rm -f "$report"' EXIT

"$@" --gtest_output="xml:$report" || exit 1
grep -q '^    <testcase .* status="run" result="completed"' "$report" && exit 0
grep -q '^    <testcase .* status="run" result="skipped"' "$report" && exit 77
echo "[lockstep] error: the program exited with 0, but reported no test as run"
exit 1
