# shellcheck shell=bash disable=SC2094,SC2154 # `run` sets the variables, and a title is no file.
# The trials with Bazel. Each starts in an empty folder beside Lockstep's sources.

no_skips=--test_env=LOCKSTEP_REQUIRE=all

# In batch mode, no server outlives the trial.
wrapper() { "$sources/tools/bazel" --batch --output_base="$PWD.output" "$@"; }

# Bazel with the system's compiler, and nothing of tools/bazel.
own_bazel() {
  local prefix rules bazel=("${OWN_BAZEL:-}") offline=()
  if [[ -z ${OWN_BAZEL:-} ]]; then
    prefix=$(conda_prefix bazel)
    bazel=(env JAVA_HOME="$prefix/lib/jvm" "$prefix/bin/bazel-real" --output_user_root="$prefix/share/bazel")
    rules=$(debian_rules)
    [[ -z $rules ]] || offline=(
      --override_repository=rules_cc="$rules/usr/share/bazel/rules/cc"
      --override_repository=bazel_skylib="$rules/usr/share/bazel/tools/skylib"
      --override_repository=rules_python="$rules/rules_python"
    )
  fi
  "${bazel[@]}" --batch --output_base="$PWD.output" "$1" "${offline[@]}" --disk_cache="$cache_dir/disk-cache" "${@:2}"
}

copy_example() {
  cp -R "$sources/examples/$1/." .
  sed -i 's|\.\./\.\.|../lockstep|' MODULE.bazel
}

# use_workspace RULE FILE ARGUMENTS: replaces Bzlmod by the manual's WORKSPACE,
# with this rule in place of its local_repository.
use_workspace() {
  rm MODULE.bazel
  from_page bazel .bazelrc 2 >>.bazelrc
  from_page bazel WORKSPACE | sed -e "1i load('@bazel_tools//tools/build_defs/repo:$2.bzl', '$1')" \
    -e "s|^local_repository|$1|" -e "s|path = \"../lockstep\"|$3|" >WORKSPACE
}

archive_arguments() {
  echo "urls = ['file://$archive'], strip_prefix = '$(basename "$archive" .tar.gz)'"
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
    platforms) cp -RL "$(wrapper info --noenable_bzlmod install_base 2>/dev/null)/platforms/." "$PWD.modules/$name" ;;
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

said_as_the_primer() {
  local lines
  mapfile -t lines < <(from_page primer "$1")
  ((${#lines[@]} > 0)) || die "the primer has no block '$1'"
  said "${lines[@]}"
}

trial_bazel_primer() {
  local file
  for file in MODULE.bazel BUILD.bazel mean_test.cc; do from_page primer $file >$file; done
  stand_in_for_the_registry
  passes wrapper test //... --test_output=all
  said_as_the_primer passes
  from_page primer mean_test.cc 2 >>mean_test.cc
  fails wrapper test //... --test_output=all
  said_as_the_primer fails
  sed -i '/numel() == 0/d' mean_test.cc
  passes wrapper test //... --test_output=all
  said "PASSED ] 3 tests"
  LOCKSTEP_BACKEND=nccl_on_cpu passes wrapper test //... --test_output=all
  said_as_the_primer "on NCCL"
  echo 'DIST_TEST(Seed, Prints, lockstep::World(1)) { FAIL() << "seed " << lockstep::Seed(); }' >>mean_test.cc
  fails wrapper test //... --test_output=all --runs_per_test=2
  said "seed 1234" "seed 1235"

  make_old_libtorch
  LOCKSTEP_LIBTORCH=old fails wrapper build //...
  said "is 2.9, and Lockstep needs 2.10 or later."
}

trial_bazel_archive() {
  copy_example tensor_parallel
  use_workspace http_archive http "$(archive_arguments), sha256 = '$checksum'"
  passes wrapper test $no_skips //...
}

trial_bazel_git() {
  copy_example tensor_parallel
  use_workspace git_repository git \
    "remote = 'file://$sources', commit = '$(git -C "$sources" rev-parse HEAD)'"
  passes wrapper test $no_skips //...
}

trial_bazel_without_libtorch() {
  copy_example without_libtorch
  [[ -n ${OWN_BAZEL:-} ]] || stand_in_for_the_registry
  sed -i -e 's|^local_path_override|archive_override|' -e "s|path = .*|$(archive_arguments),|" MODULE.bazel
  from_page bazel .bazelrc >own.bazelrc
  echo "import %workspace%/own.bazelrc" >>.bazelrc
  sed -i '/^build /d' .bazelrc
  passes own_bazel test $no_skips //...
  passes ls -d "$PWD.output"/external/*lockstep_abseil
  fails ls -d "$PWD.output"/external/*lockstep_libtorch
  CUDA_VISIBLE_DEVICES=5 CUDA_DEVICE_ORDER=PCI_BUS_ID passes own_bazel test //... --run_under='sh -c env' --test_output=all
  said CUDA_VISIBLE_DEVICES=5 CUDA_DEVICE_ORDER=PCI_BUS_ID
  fails own_bazel build //... --cxxopt=-std=c++17
  said "Lockstep needs C++20"
}

# The headers of LibTorch and Lockstep must not break a build that allows no warning.
trial_bazel_own() {
  local file
  for file in MODULE.bazel BUILD.bazel mean_test.cc; do from_page primer $file >$file; done
  from_page bazel .bazelrc >.bazelrc
  [[ -n ${OWN_BAZEL:-} ]] || stand_in_for_the_registry
  passes own_bazel test $no_skips --per_file_copt=mean_test@-Wall,-Wextra,-Werror //...
  passes grep -q lockstep_precompiled bazel-bin/mean_test_lockstep_header/flags
}

# With Bzlmod, and with targets of the project's own for all three libraries.
trial_bazel_module() {
  local prefix
  prefix=$(conda_prefix libtorch compiler common)
  copy_example tensor_parallel
  stand_in_for_the_registry
  cat >>MODULE.bazel <<EOF
folder = use_repo_rule("@bazel_tools//tools/build_defs/repo:local.bzl", "new_local_repository")
folder(name = "own", path = "$prefix", build_file = "//:own.BUILD")
lockstep = use_extension("@lockstep//third_party:extensions.bzl", "dependencies")
lockstep.use(abseil = "@own//:abseil", googletest = "@own//:googletest", libtorch = "@own//:libtorch")
EOF
  sed "s|PREFIX|$prefix|g" "$here/own.BUILD" >own.BUILD
  cat >>parallel_mlp_test.cc <<<'static_assert(OWN_abseil + OWN_googletest + OWN_libtorch == 3);'
  passes wrapper test $no_skips //...
}

# Lockstep's own tests, which need its development repositories, under Bzlmod.
trial_bazel_development() {
  cp -R "$sources/." .
  [[ -n ${OWN_BAZEL:-} ]] || stand_in_for_the_registry
  passes own_bazel build --enable_bzlmod --noenable_workspace --nobuild //framework/e2e:features_test
}

# The manual's script for CI, with the real Bazel. The GPU job finds no GPU.
trial_bazel_ci() {
  copy_example without_libtorch
  use_workspace http_archive http "$(archive_arguments)"
  from_page ci ci.sh >ci.sh
  cat >needs_test.cc <<EOF
#include "lockstep/lockstep.h"
DIST_TEST(Needs, AGpu, lockstep::World(1).RunIf(lockstep::MinGpus(1))) {}
DIST_TEST(Needs, ToBeAlone, lockstep::World(1).RunIf(lockstep::Standalone())) {}
EOF
  echo 'dist_cc_test(name = "needs_test", srcs = ["needs_test.cc"], torch = False, gpus = 1)' >>BUILD.bazel
  # Without LibTorch, the CUDA toolchain would only be another compiler.
  cat >bazel <<EOF
#!/usr/bin/env bash
for word; do [[ \$word == --config=cuda ]] || words+=("\$word"); done
exec "$sources/tools/bazel" --batch --output_base="$PWD.output" "\${words[@]}"
EOF
  chmod +x bazel
  export BAZEL=$PWD/bazel CUDA_VISIBLE_DEVICES=
  passes bash ci.sh cpu
  fails bash ci.sh gpu
  passes bash ci.sh standalone
  fails bash ci.sh merge
  said "Failed in reports/gpu: needs_test Needs.AGpu" "4 passed, 1 failed, 0 ran in no job"
}
