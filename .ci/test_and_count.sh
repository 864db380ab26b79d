# shellcheck shell=bash
# What .ci/run and .ci/full share. Meant to be sourced from the top folder.

# shellcheck source=tools/toolchain/install.sh
source tools/toolchain/install.sh

events=$(mktemp)
trap 'rm -f "$events"' EXIT

# run_tests ARGUMENT...: runs `tools/bazel test`, and notes where the reports go.
# Results are never taken from a cache.
run_tests() {
  tools/bazel test --keep_going --cache_test_results=no \
    --build_event_json_file="$events" "$@"
}

# count_cases REPORT...: prints "N passed, N failed, N skipped". A report that
# cannot be read counts as one failure.
count_cases() {
  local xmllint report counts all bad left_out passed=0 failed=0 skipped=0
  local is_bad='failure or error'
  local is_left_out="not($is_bad) and (skipped or @status='notrun')"
  xmllint=$(conda_prefix lint)/bin/xmllint
  for report in "$@"; do
    counts=$("$xmllint" --huge --xpath "concat(count(//testcase), ' ', \
      count(//testcase[$is_bad]), ' ', count(//testcase[$is_left_out]))" "$report") ||
      counts="1 1 0"
    read -r all bad left_out <<<"$counts"
    passed=$((passed + all - bad - left_out))
    failed=$((failed + bad))
    skipped=$((skipped + left_out))
  done
  echo "$passed passed, $failed failed, $skipped skipped"
}

# Counts the cases of the last run_tests. Fails unless some passed and none failed.
print_count() {
  local reports line
  mapfile -t reports < <(grep -o '"name":"test.xml","uri":"file://[^"]*' "$events" | sed 's|.*file://||')
  line=$(count_cases "${reports[@]}")
  echo "$line"
  [[ $line != "0 passed"* && $line == *" 0 failed"* ]]
}
