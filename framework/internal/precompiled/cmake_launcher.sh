#!/usr/bin/env bash
# cmake_launcher.sh HEADER CACHE COMMAND... runs the COMMAND by which CMake
# compiles a source, with HEADER precompiled if precompile.sh allows it. The
# header is precompiled below CACHE, with the flags of that command.
set -uo pipefail

# shellcheck source=framework/internal/precompiled/precompile.sh
source "${BASH_SOURCE[0]%/*}/precompile.sh"

# drop_unused_macros HEADER COMPILE... sets `needed` to COMPILE without the -D
# flags whose names stand in none of HEADER's files. GCC would demand them of
# every user of the header.
drop_unused_macros() {
  local files flag name
  mapfile -t files < <(preprocess "${@:2}" <"$1" | LC_ALL=C sed -n '\@^# 1 "/proc/@d; s/^# 1 "\([^<].*\)" 1.*/\1/p' | sort -u)
  needed=()
  for flag in "${@:2}"; do
    name=${flag#-D}
    if [[ $flag != -D?* ]] || grep -qsFw -e "${name%%[=(]*}" -- "$1" "${files[@]}"; then needed+=("$flag"); fi
  done
}

# precompile_once HEADER CACHE FINGERPRINT COMPILE... fills CACHE/FINGERPRINT
# unless another compilation has. A precompiled header has some 500 MB, so only
# the four last used are kept. GCC reads the text of one that was just removed.
precompile_once() (
  folder=$2/$3
  mkdir -p "$folder" && exec 9>"$folder/lock" && flock 9 || return
  [[ ! -f $folder/$NAME.gch ]] || return 0
  [[ ! -f $folder/failed ]] || return
  drop_unused_macros "$1" "${@:4}"
  [[ $(fingerprint_of "$1" "${needed[@]}") == "$3" ]] || return
  precompile "$1" "$folder" "${needed[@]}" || ! touch "$folder/failed" || return
  # A header may have been edited meanwhile.
  [[ $(fingerprint_of "$1" "${needed[@]}") == "$3" ]] && mv "$folder/partial.gch" "$folder/$NAME.gch" || return
  # shellcheck disable=SC2012 # The folders are named by fingerprints.
  cd "$2" && ls -t -- */lock | sed -n "5,\$s/lock\$/$NAME.gch/p" | xargs rm -f
)

main() {
  local header=$1 cache=$2 command=("${@:3}") compile=() files=() source='' last_passed=/dev/null found use
  shift 2
  while (($#)); do
    case $1 in
      -c | -o | -MT | -MF)
        [[ $1 != -c ]] || source=$2
        [[ $1 != -o ]] || last_passed=$2.checked
        files+=("$1" "$2") && shift
        ;;
      -MD) files+=("$1") ;;
      # CMake 3.28 gives these to every source, and maps the modules that it has.
      -fmodules-ts | -fdeps-format=*) [[ " ${command[*]}" == *" -fmodule-mapper="* ]] || compile+=("$1") ;;
      -fmodule-mapper=*) [[ $(grep -cv '^[$]root ' "${1#*=}" 2>&1) == 0 ]] || exec "${command[@]}" ;;
      *) compile+=("$1") ;;
    esac
    shift
  done
  if [[ $source ]] && is_supported "${compile[@]}" &&
    found=$(check "$last_passed" "$header" "$(leading_includes "$source")" "$source" "${compile[@]}") &&
    precompile_once "$header" "$cache" "$found" "${compile[@]}"; then
    flags_to_use "$cache/$found"
    exec "${compile[@]}" "${files[@]}" "${use[@]}" -Wno-invalid-pch
  fi
  exec "${command[@]}"
}

main "$@"
