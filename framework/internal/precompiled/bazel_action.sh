#!/usr/bin/env bash
# The actions of rules.bzl. The first argument names one of the functions here.
# precompile.sh says what COMPILE stands for.
set -uo pipefail

# shellcheck source=framework/internal/precompiled/precompile.sh
source "${BASH_SOURCE[0]%/*}/precompile.sh"

# bazel_precompile HEADER FOLDER COMPILE... also writes FOLDER/fingerprint and
# the response file FOLDER/flags. After a failure, all outputs are empty.
bazel_precompile() {
  if is_supported "${@:3}" && precompile "$@" && fingerprint_of "$1" "${@:3}" >"$2/fingerprint"; then
    mv "$2/partial.gch" "$2/$NAME.gch"
    flags_to_use "$2"
    printf '"%s"\n' "${use[@]}" >"$2/flags"
  else
    tee "$2"/{"$NAME","$NAME.gch",flags,fingerprint} </dev/null
  fi
}

bazel_leading_includes() { leading_includes "$1" >"$2"; }

# all_may_use HEADER FOLDER [INCLUDES SOURCE]... -- COMPILE...
all_may_use() {
  local header=$1 folder=$2 files=() found
  shift 2
  while [[ $1 != -- ]]; do files+=("$1") && shift; done
  [[ -s $folder/flags ]] || return
  while ((${#files[@]})); do
    found=$(check /dev/null "$header" "$(<"${files[0]}")" "${files[1]}" "${@:2}") &&
      [[ $found == "$(<"$folder/fingerprint")" ]] || return
    files=("${files[@]:2}")
  done
}

# bazel_check OUTPUT ARGUMENTS... copies FOLDER/flags to OUTPUT if `all_may_use`.
# Bazel recompiles only when an included file changes, so the decision also goes
# into a comment in OUTPUT.h, which is included.
bazel_check() {
  { ! all_may_use "${@:2}" || cat "$3/flags"; } >"$1"
  sed 's|^|// |' "$1" >"$1.h"
  printf '"%s"\n' -include "$1.h" >>"$1"
}

"$@"
