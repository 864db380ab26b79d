#!/usr/bin/env bash
# Precompiles a header with GCC, and decides whether a source file may use it.
# Bazel (rules.bzl) and CMake (cmake/testing.cmake) both run this script.
#
# A precompiled header is included before the first line of a source file. That
# is allowed only if it changes nothing but the order of includes, which two
# checks establish:
#
#  1. The header has the same fingerprint under the source's flags as under the
#     flags that it was precompiled with.
#  2. The includes at the top of the source give the same lines and macros with
#     the header as without it (compare.awk).
#
# If a check fails, or anything else does, the source is compiled in the
# ordinary way, and that compilation reports the error if there is one.
#
# COMPILE stands for the compiler and its flags, without inputs and outputs.
set -uo pipefail

readonly HERE=${BASH_SOURCE[0]%/*}
readonly NAME=lockstep_precompiled.h
readonly END=lockstep_end_of_precompiled_header

# A file with the checksum of the texts that last passed the second check.
last_passed=/dev/null

# Succeeds if COMPILE can use our precompiled header at all.
is_supported() {
  local flag
  for flag in "${@:2}"; do
    case $flag in
      --coverage | -ftest-coverage | -fmodules* | -include* | -save-temps* | --save-temps* | @*) return 1 ;;
    esac
  done
  [[ $(LC_ALL=C "$1" -v 2>&1) == *$'\n''gcc version '* ]]
}

leading_includes() { LC_ALL=C awk -f "$HERE/leading_includes.awk" <"$1"; }

# preprocess COMPILE... reads a source from its standard input, under a name
# whose folder has no headers.
preprocess() { "$1" -dD "${@:2}" -w -E -fno-working-directory -xc++ /proc/self/fd/0 2>/dev/null; }

# with_header HEADER prints the start of a source that includes HEADER first.
with_header() { cat "$1" && echo "$END"; }

# fingerprint COMPILE... reads a preprocessed `with_header`. Warnings do not
# affect the code, and macros and search paths show in the preprocessed text.
fingerprint() {
  {
    LC_ALL=C "$1" --version
    while (($#)); do
      case $1 in
        -[DUI] | -isystem | -iquote) shift ;;
        -Wp,*) printf '%s\n' "$1" ;;
        -[DUIWw]* | -isystem* | -iquote* | -pedantic* | -fdiagnostics-*) ;;
        *) printf '%s\n' "$1" ;;
      esac
      shift
    done
    LC_ALL=C sed -n "\@^# 1 \"/proc/self/fd/0\"\$@,/^$END\$/p" | LC_ALL=C grep -a ''
  } | sha256sum | cut -c -32
}

# fingerprint_of HEADER COMPILE...
fingerprint_of() { with_header "$1" | preprocess "${@:2}" | fingerprint "${@:2}"; }

# check HEADER INCLUDES SOURCE COMPILE... makes the second check, where INCLUDES
# is the text of the leading includes of SOURCE. It prints the fingerprint.
check() (
  compile=("$4" -iquote "$(dirname "$3")" "${@:5}")
  folder=$(mktemp -d) || return
  trap 'rm -r "$folder"' EXIT
  preprocess "${compile[@]}" <<<"$2" >"$folder/without" &
  { with_header "$1" && echo "$2"; } | preprocess "${compile[@]}" >"$folder/with"
  status=$?
  wait $! && ((status == 0)) || return
  texts=$(cat "$HERE/compare.awk" "$folder"/{with,without} | sha256sum)
  if [[ $texts != "$(cat "$last_passed" 2>/dev/null)" ]]; then
    LC_ALL=C awk -v end="$END" -f "$HERE/compare.awk" "$folder"/{with,without} || return
    echo "$texts" >"$last_passed"
  fi
  fingerprint "${@:4}" <"$folder/with"
)

# precompile HEADER FOLDER COMPILE... writes FOLDER/partial.gch. The line marker
# makes all of it a system header, because GCC before 15 forgets the pragmas by
# which a precompiled header has turned its own warnings off.
precompile() {
  { echo "# 1 \"$2/$NAME\" 3" && cat "$1"; } >"$2/$NAME" &&
    "${@:3}" -w -MD -MF /dev/null -xc++-header -c "$2/$NAME" -o "$2/partial.gch" 2>/dev/null
}

# Sets `use` to the flags that include the precompiled header in FOLDER. With
# -fpch-deps, the build system still learns of every header inside. The header is
# found by search because Clang-based tools, given its path, would read the .gch.
flags_to_use() { use=(-iquote "$1" -include "$NAME" -fpch-deps); }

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
    found=$(check "$header" "$(<"${files[0]}")" "${files[1]}" "${@:2}") &&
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

# cmake_launcher HEADER CACHE COMMAND... runs the COMMAND by which CMake compiles
# a source. The header is precompiled below CACHE, with the flags of that command.
cmake_launcher() {
  local header=$1 cache=$2 command=("${@:3}") compile=() files=() source='' found use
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
    found=$(check "$header" "$(leading_includes "$source")" "$source" "${compile[@]}") &&
    precompile_once "$header" "$cache" "$found" "${compile[@]}"; then
    flags_to_use "$cache/$found"
    exec "${compile[@]}" "${files[@]}" "${use[@]}" -Wno-invalid-pch
  fi
  exec "${command[@]}"
}

"$@"
