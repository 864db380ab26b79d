# shellcheck shell=bash disable=SC2094,SC2154 # `run` sets the variables, and a title is no file.
# The trials with Bazel. Each starts in an empty folder beside Lockstep's sources.

no_skips=--test_env=LOCKSTEP_REQUIRE=all

# In batch mode, no server outlives the trial.
wrapper() { "$sources/tools/bazel" --batch --output_base="$PWD.output" "$@"; }

# Bazel with the system's compiler, and nothing of tools/bazel.
own_bazel() {
  local prefix rules offline=()
  prefix=$(conda_prefix bazel)
  rules=$(debian_rules)
  [[ -z $rules ]] || offline=(
    --override_repository=rules_cc="$rules/usr/share/bazel/rules/cc"
    --override_repository=bazel_skylib="$rules/usr/share/bazel/tools/skylib"
    --override_repository=rules_python="$rules/rules_python"
  )
  JAVA_HOME=$prefix/lib/jvm "$prefix/bin/bazel-real" --batch --output_user_root="$prefix/share/bazel" \
    --output_base="$PWD.output" "$1" "${offline[@]}" --disk_cache="$cache_dir/disk-cache" "${@:2}"
}

copy_example() { cp -R "$sources/examples/$1/." .; }

# take_lockstep_from RULE FILE ARGUMENTS: replaces the local_repository of WORKSPACE.
take_lockstep_from() {
  sed -i -e "1i load('@bazel_tools//tools/build_defs/repo:$2.bzl', '$1')" \
    -e "s|^local_repository|$1|" -e "s|path = \"../..\"|$3|" WORKSPACE
}

take_the_archive() {
  take_lockstep_from http_archive http \
    "url = 'file://$archive', sha256 = '$checksum', strip_prefix = '$(basename "$archive" .tar.gz)'"
}

said_as_the_primer() {
  local lines
  mapfile -t lines < <(from_page primer "$1")
  ((${#lines[@]} > 0)) || die "the primer has no block '$1'"
  said "${lines[@]}"
}

trial_bazel_primer() {
  local file
  for file in WORKSPACE BUILD.bazel mean_test.cc; do from_page primer $file >$file; done
  passes wrapper test //... --test_output=all
  said_as_the_primer passes
  from_page primer mean_test.cc 2 >>mean_test.cc
  fails wrapper test //... --test_output=all
  said_as_the_primer fails
  sed -i '/numel() == 0/d' mean_test.cc
  passes wrapper test //... --test_output=all
  said "PASSED ] 3 tests"

  make_old_libtorch
  LOCKSTEP_LIBTORCH=old fails wrapper build //...
  said "is 2.9, and Lockstep needs 2.10 or later."
}

trial_bazel_archive() {
  copy_example tensor_parallel
  take_the_archive
  passes wrapper test $no_skips //...
}

trial_bazel_git() {
  copy_example tensor_parallel
  take_lockstep_from git_repository git \
    "remote = 'file://$sources', commit = '$(git -C "$sources" rev-parse HEAD)'"
  passes wrapper test $no_skips //...
}

trial_bazel_without_libtorch() {
  copy_example without_libtorch
  take_the_archive
  passes own_bazel test $no_skips //...
  [[ ! -e $PWD.output/external/lockstep_libtorch ]] || die "LibTorch was fetched"
  CUDA_VISIBLE_DEVICES=5 CUDA_DEVICE_ORDER=PCI_BUS_ID passes own_bazel test //... --run_under='sh -c env' --test_output=all
  said CUDA_VISIBLE_DEVICES=5 CUDA_DEVICE_ORDER=PCI_BUS_ID
  fails own_bazel build //... --cxxopt=-std=c++17
  said "Lockstep needs C++20"
}

# Gives Bzlmod, in place of its registry, the modules that Bazel itself depends
# on. Only rules_cc and platforms have anything that a C++ build needs.
stand_in_for_the_registry() {
  local name rules
  rules=$(debian_rules)
  [[ -n $rules ]] || return 0
  for name in apple_support buildozer platforms protobuf rules_cc rules_java rules_license rules_proto rules_python zlib; do
    mkdir -p "$PWD.modules/$name"
    case $name in
    platforms) cp -RL "$(wrapper info install_base 2>/dev/null)/platforms/." "$PWD.modules/$name" ;;
    rules_cc) cp -RL "$rules/usr/share/bazel/rules/cc/." "$PWD.modules/$name" ;;
    rules_python) cp -RL "$rules/rules_python/." "$PWD.modules/$name" ;;
    esac
    rm -f "$PWD.modules/$name/MODULE.bazel"
    echo "module(name = '$name')" >"$PWD.modules/$name/MODULE.bazel"
    echo "common --override_module=$name=$PWD.modules/$name" >>.bazelrc
  done
  echo "use_repo(use_extension('//host:extension.bzl', 'host_platform'), 'host_platform')" >>"$PWD.modules/platforms/MODULE.bazel"
  echo "common --registry=file://$PWD.modules --lockfile_mode=off" >>.bazelrc
}

# With Bzlmod, and with targets of the project's own for all three libraries.
trial_bazel_module() {
  local prefix
  prefix=$(conda_prefix libtorch compiler common)
  copy_example tensor_parallel
  stand_in_for_the_registry
  rm WORKSPACE
  sed -i 's|\.\./\.\.|../lockstep|' MODULE.bazel
  cat >>MODULE.bazel <<EOF
folder = use_repo_rule("@bazel_tools//tools/build_defs/repo:local.bzl", "new_local_repository")
folder(name = "own", path = "$prefix", build_file = "//:own.BUILD")
lockstep = use_extension("@lockstep//third_party:extensions.bzl", "dependencies")
lockstep.use(abseil = "@own//:abseil", googletest = "@own//:googletest", libtorch = "@own//:libtorch")
EOF
  sed "s|PREFIX|$prefix|g" "$here/own.BUILD" >own.BUILD
  cat >>parallel_mlp_test.cc <<<'static_assert(OWN_abseil + OWN_googletest + OWN_libtorch == 3);'
  passes wrapper test $no_skips --enable_bzlmod //...
}
