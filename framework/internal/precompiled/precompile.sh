# shellcheck shell=bash
# Precompiles a header with GCC, and decides whether a source file may use it.
# bazel_action.sh and cmake_launcher.sh source this file.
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

readonly HERE=${BASH_SOURCE[0]%/*}
readonly NAME=lockstep_precompiled.h
readonly END=lockstep_end_of_precompiled_header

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

# check LAST_PASSED HEADER INCLUDES SOURCE COMPILE... makes the second check,
# where INCLUDES is the text of the leading includes of SOURCE. It prints the
# fingerprint. The file LAST_PASSED keeps the checksum of the texts that last
# passed, which are not compared again.
check() (
  last_passed=$1 && shift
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
# shellcheck disable=SC2034 # The caller reads it.
flags_to_use() { use=(-iquote "$1" -include "$NAME" -fpch-deps); }
