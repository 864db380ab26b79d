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
#  2. The includes at the top of the source give the same set of preprocessed
#     lines, and the same macros, with the header as without it.
#
# If a check fails, or anything else does, the source is compiled in the
# ordinary way, and that compilation reports the error if there is one.
#
# COMPILE stands for the compiler and its flags, without inputs and outputs.
set -uo pipefail
export LC_ALL=C

readonly NAME=lockstep_precompiled.h
readonly END=lockstep_end_of_precompiled_header

# Prints the #include lines of SOURCE that only comments precede.
leading_includes() {
  awk '
    {
      sub(/\r$/, "")
      if (NR == 1) sub(/^\357\273\277/, "")
      if (/\\$/) exit
      if (in_comment && !sub(/^([^*]|\*+[^*\/])*\*+\//, "")) next
      while (sub(/^[ \t]*\/\*([^*]|\*+[^*\/])*\*+\//, "")) {}
      in_comment = /^[ \t]*\/\*/
      if (in_comment || /^[ \t]*(\/\/|$)/) next
      if (!match($0, /^[ \t]*#[ \t]*include[ \t]*(<[^>]*>|"[^"]*")/)) exit
      print substr($0, 1, RLENGTH)
      if (substr($0, RLENGTH + 1) !~ /^[ \t]*(\/\/|$)/) exit
    }' "$1"
}

# preprocess COMPILE... reads a source from its standard input.
preprocess() { "$@" -w -E -dD -fno-working-directory -xc++ /dev/stdin 2>/dev/null; }

# with_header HEADER prints the start of a source that includes HEADER first.
with_header() { cat "$1" && echo "$END"; }

# fingerprint COMPILE... reads a preprocessed `with_header`. Warnings do not
# affect the code, and macros and search paths show in the preprocessed text.
fingerprint() {
  {
    while (($#)); do
      case $1 in
        -[DUI] | -isystem | -iquote | -M[FT]) shift ;;
        -Wp,*) printf '%s\n' "$1" ;;
        -[DUIWw]* | -isystem* | -iquote* | -pedantic* | -fdiagnostics-*) ;;
        *) printf '%s\n' "$1" ;;
      esac
      shift
    done
    sed -n "\@^# 1 \"/dev/stdin\"\$@,/^$END\$/p"
  } | sha256sum | cut -c -32
}

# Reads preprocessed text, and prints a checksum of its lines, in any order, and
# of the macros that are defined at its end. The lines of the C library are left
# out, because it words some declarations by which of its headers comes first.
summarize() {
  awk -v end="$END" '
    $1 == "#define" || $1 == "#undef" {
      name = $2
      sub(/\(.*/, "", name)
      macros[name] = $1 == "#define" ? $0 : ""
      next
    }
    $1 == "#" {
      folder = $0
      sub(/^[^"]*"/, "", folder)
      sub(/[^\/]*$/, "", folder)
      if (/\/stdc-predef\.h"/) c_library = folder
      in_c_library = (folder == c_library && folder != "") || (folder ~ /\/(sys|bits)\/$/ && folder !~ /c\+\+/)
      next
    }
    !in_c_library && $0 != end { print }
    END { for (name in macros) print macros[name] }' | sort -u | sha256sum
}

# check HEADER INCLUDES SOURCE COMPILE... makes the second check, where INCLUDES
# is a file with the leading includes of SOURCE. It prints the fingerprint.
check() {
  local header=$1 includes=$2 compile=("$4" -iquote "$(dirname "$3")" "${@:5}") with status=1
  with=$(mktemp) || return
  if { with_header "$header" && cat "$includes"; } | preprocess "${compile[@]}" >"$with" &&
    [[ $(summarize <"$with") == "$(preprocess "${compile[@]}" <"$includes" | summarize)" ]]; then
    fingerprint "${@:4}" <"$with"
    status=0
  fi
  rm "$with"
  return "$status"
}

is_gcc() { [[ $("$1" -v 2>&1) == *$'\n''gcc version '* ]]; }

# precompile HEADER FOLDER COMPILE...
precompile() {
  cat "$1" >"$2/$NAME" &&
    "${@:3}" -w -MD -MF /dev/null -xc++-header "$2/$NAME" -o "$2/partial.gch" 2>/dev/null &&
    mv "$2/partial.gch" "$2/$NAME.gch"
}

# Sets `use` to the flags that include the precompiled header in FOLDER. With
# -fpch-deps, the build system still learns of every header inside. The header is
# found by search because Clang-based tools, given its path, would read the .gch.
flags_to_use() { use=(-iquote "$1" -include "$NAME" -fpch-deps); }

# bazel_precompile HEADER FOLDER COMPILE... also writes FOLDER/fingerprint and
# the response file FOLDER/flags. After a failure, all outputs are empty.
bazel_precompile() {
  if is_gcc "$3" && precompile "$@"; then
    flags_to_use "$2"
    printf '"%s"\n' "${use[@]}" >"$2/flags"
    with_header "$1" | preprocess "${@:3}" | fingerprint "${@:3}" >"$2/fingerprint"
  else
    tee "$2"/{"$NAME","$NAME.gch",flags,fingerprint} </dev/null
  fi
}

bazel_leading_includes() { leading_includes "$1" >"$2"; }

# bazel_check OUTPUT HEADER FOLDER [INCLUDES SOURCE]... -- COMPILE... copies
# FOLDER/flags to OUTPUT if every source may use the header.
bazel_check() {
  local output=$1 header=$2 folder=$3 files=() found
  shift 3
  while [[ $1 != -- ]]; do files+=("$1") && shift; done
  : >"$output"
  [[ -s $folder/flags ]] || return 0
  while ((${#files[@]})); do
    found=$(check "$header" "${files[@]:0:2}" "${@:2}") || return 0
    [[ $found == "$(<"$folder/fingerprint")" ]] || return 0
    files=("${files[@]:2}")
  done
  cat "$folder/flags" >"$output"
}

# Succeeds if every file that the dependency file RULE names is older than RULE.
is_up_to_date() {
  local file files
  # shellcheck disable=SC2162 # Backslashes join lines and escape spaces, as in make.
  [[ -f $1 ]] && read -a files <"$1" || return
  for file in "${files[@]:1}"; do
    [[ $file == /dev/stdin || ($file -ot $1 && -e $file) ]] || return
  done
}

# check_once FOLDER HEADER SOURCE COMPILE... is `check`, but keeps its result in
# FOLDER until the command, the leading includes or a header changes.
check_once() {
  local kept=$1 header=$2 source=$3 includes inputs
  shift 3
  includes=$(leading_includes "$source")
  inputs=$(printf '%s\n' "$includes" "$@" && cat "$header" && "$1" --version)
  if [[ $inputs != "$(cat "$kept/inputs" 2>/dev/null)" ]] || ! is_up_to_date "$kept/headers.d"; then
    rm -rf "$kept" && mkdir "$kept" && printf '%s\n' "$includes" >"$kept/includes" || return
    check "$header" "$kept/includes" "$source" "$@" -MD -MT headers -MF "$kept/headers.d" >"$kept/fingerprint"
    printf '%s\n' "$inputs" >"$kept/inputs"
  fi
  grep . "$kept/fingerprint"
}

# precompile_once HEADER FOLDER COMPILE... is `precompile` for parallel callers.
# A precompiled header has some 500 MB, so only the four last used are kept. GCC
# reads the header's text in place of one that has just been removed.
precompile_once() (
  mkdir -p "$2" && exec 9>"$2/lock" && flock 9 || return
  [[ ! -f $2/$NAME.gch ]] || return 0
  precompile "$@" || return
  # shellcheck disable=SC2012 # The folders are named by fingerprints.
  cd "$2/.." && ls -t -- */lock | sed -n "5,\$s/lock\$/$NAME.gch/p" | xargs rm -f
)

# cmake_launcher HEADER CACHE COMMAND... runs the COMMAND by which CMake compiles
# a source. The header is precompiled below CACHE, with the flags of that command.
cmake_launcher() {
  local header=$1 cache=$2 command=("${@:3}") compile=() source='' object='' found use=()
  shift 2
  while (($#)); do
    case $1 in
      -c) source=$2 && shift ;;
      -o) object=$2 && shift ;;
      -MT | -MF) shift ;;
      -MD) ;;
      # Coverage, modules and the project's own precompiled header rule ours out.
      --coverage | -ftest-coverage | -fmodules* | -include | @*) exec "${command[@]}" ;;
      *) compile+=("$1") ;;
    esac
    shift
  done
  if [[ $source && $object ]] && is_gcc "${compile[0]}" &&
    found=$(check_once "$object.precompiled" "$header" "$source" "${compile[@]}") &&
    precompile_once "$header" "$cache/$found" "${compile[@]}"; then
    flags_to_use "$cache/$found"
  fi
  exec "${command[@]}" "${use[@]}"
}

"$@"
