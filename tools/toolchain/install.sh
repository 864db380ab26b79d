# shellcheck shell=bash
# Installs pinned tools into the user's cache folder. Meant to be sourced.
#
# A folder's name holds a hash of its pins, so a change of pins installs a new
# folder beside the old one. A folder counts only once it has a `.complete`
# mark; one without is what an interrupted run left, and is made anew.

toolchain_dir=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")

say() { printf 'lockstep: %s\n' "$*" >&2; }

die() {
  say "$@"
  exit 1
}

# Prints a path that somebody typed as an absolute one.
absolute_path() {
  local path=$1
  path=${path#"${path%%[![:space:]]*}"}
  path=${path%"${path##*[![:space:]]}"}
  readlink -m -- "${path/#\~\//$HOME/}"
}

cache_dir=$(absolute_path "${LOCKSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep}")
if [[ $cache_dir == *[[:space:]\'\"\\,:]* ]]; then
  die "the toolchain cannot live in '$cache_dir': set LOCKSTEP_CACHE to a path without spaces, quotes, commas or colons"
fi

# install_once FOLDER COMMAND...: has COMMAND fill FOLDER, unless that is done.
install_once() {
  local folder=$1
  shift
  [[ -e $folder/.complete ]] && return
  if ! mkdir -p "$cache_dir" 2>/dev/null || [[ ! -w $cache_dir ]]; then
    die "cannot write to $cache_dir: set LOCKSTEP_CACHE to a folder of yours"
  fi
  (
    # COMMAND inherits the lock, so it holds even if only this shell is killed.
    if ! flock --nonblock 9; then
      say "waiting for another installation in $cache_dir"
      flock 9 || exit
    fi
    [[ -e $folder/.complete ]] && exit
    rm -rf "$folder" && "$@" >&2 </dev/null && touch "$folder/.complete"
  ) 9>"$cache_dir/install.lock"
}

find_package_manager() {
  local candidate
  for candidate in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
    type -P "$candidate" && return
  done
  die "no package manager found: install micromamba, mamba or conda, put it on PATH and run this again"
}

create_prefix() {
  local manager=$1 prefix=$2
  shift 2
  say "installing ${prefix##*/} into $cache_dir (needed once)"
  # The override lets CUDA packages install on a machine without a GPU.
  CONDA_OVERRIDE_CUDA=13.0 "$manager" create --yes --prefix "$prefix" \
    --override-channels --channel conda-forge "$@"
}

read_pins() {
  local name
  for name in "$@"; do
    grep '^[^#]' "$toolchain_dir/$name.pins"
  done
}

# prefix_path NAME...: prints where the packages of the files NAME.pins belong.
prefix_path() {
  local hash
  hash=$(read_pins "$@" | sha256sum)
  printf '%s\n' "$cache_dir/$1-${hash:0:10}"
}

# conda_prefix NAME...: as prefix_path, and installs them first if need be.
conda_prefix() {
  local prefix manager pins
  prefix=$(prefix_path "$@")
  if [[ ! -e $prefix/.complete ]]; then
    [[ $(uname -sm) == "Linux x86_64" ]] ||
      die "the pinned toolchain is for Linux x86_64, and this is $(uname -sm)"
    manager=$(find_package_manager) || exit
    mapfile -t pins < <(read_pins "$@")
    install_once "$prefix" create_prefix "$manager" "$prefix" "${pins[@]}" ||
      die "could not install ${prefix##*/}; the cause is above. It is safe to run this again"
  fi
  printf '%s\n' "$prefix"
}

unpack_debian_rules() {
  local folder=$1 package
  say "installing rules_cc and Skylib into $cache_dir (needed once)"
  # Package lists of our own need no root, and are never out of date.
  local apt=(apt-get -o "Dir::State::Lists=$folder/apt/lists"
    -o "Dir::Cache=$folder/apt" -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$folder/apt/lists/partial" && cd "$folder/apt" || return
  # One broken source fails the update; only the download matters.
  "${apt[@]}" -qq update
  "${apt[@]}" -q download bazel-rules-cc=0.0.4-2 bazel-skylib=1.0.3-2 || return
  for package in ./*.deb; do
    dpkg -x "$package" "$folder" || return
  done
  cd "$folder" && rm -rf apt && cp -RL "$toolchain_dir/rules_python" .
}

# Prints the folder with Debian's copies of the rule sets that Bazel would
# otherwise download. Prints nothing where they are not to be had.
debian_rules() {
  local folder=$cache_dir/debian12-rules-1
  grep -qsx 'VERSION_CODENAME=bookworm' /etc/os-release || return 0
  if install_once "$folder" unpack_debian_rules "$folder"; then
    printf '%s\n' "$folder"
  else
    say "Debian's rules_cc is not to be had, so Bazel will download its own"
  fi
}
