# shellcheck shell=bash disable=SC2094,SC2154 # `run` sets the variables, and a title is no file.
# The trials with CMake. Each starts in an empty folder beside Lockstep's sources.

# Gives CMake a compiler and all libraries but LibTorch.
enter_toolchain() {
  local tools
  tools=$(conda_prefix cmake)
  CMAKE_PREFIX_PATH=$(conda_prefix compiler common)
  export PATH=$tools/bin:$PATH CMAKE_PREFIX_PATH CMAKE_GENERATOR=Ninja
  export CXX=$CMAKE_PREFIX_PATH/bin/x86_64-conda-linux-gnu-g++
  CMAKE_BUILD_PARALLEL_LEVEL=$(nproc)
  export CMAKE_BUILD_PARALLEL_LEVEL
}

# builds FOLDER OPTION...: into the folder `build`.
builds() {
  passes cmake -S "$1" -B build "${@:2}"
  passes cmake --build build
}

cases() { ctest --test-dir build --output-on-failure --no-tests=error "$@"; }

trial_cmake_without_libtorch() {
  enter_toolchain
  builds "$sources/examples/without_libtorch"
  LOCKSTEP_REQUIRE=all passes cases
  said "out of 3"
}

# Only configures, so it takes seconds.
trial_cmake_search() {
  local cmake prefix cuda
  prefix=$(conda_prefix libtorch compiler common)
  cuda=$(conda_prefix libtorch_cuda cuda common)
  enter_toolchain
  cmake=$(type -P cmake)
  # remembers FOLDER VARIABLE=VALUE...: a new build finds the LibTorch in FOLDER
  # through the variables, and a later configuration does without them.
  remembers() {
    rm -rf build
    passes env "${@:2}" cmake -S "$sources" -B build
    passes env -i PATH=/usr/bin:/bin "$cmake" build
    said "Lockstep uses LibTorch" "in $1"
  }
  remembers "$prefix" CMAKE_PREFIX_PATH="$prefix"
  remembers "$prefix" LOCKSTEP_LIBTORCH="$prefix"
  remembers "$prefix" Torch_DIR="$prefix/share/cmake/Torch"
  remembers "$(conda_prefix peers)" PATH="$(conda_prefix peers)/bin:$PATH"
  passes cmake build -DTorch_ROOT="$prefix"
  said "in $prefix"

  # A CUDA build whose headers are elsewhere.
  mkdir -p torch/include
  ln -s "$cuda/lib" torch/lib
  ln -s "$cuda/include/torch" torch/include/torch
  remembers "$PWD/torch" LOCKSTEP_LIBTORCH="$PWD/torch" CUDA_HOME="$cuda"
  passes grep -r -m1 -e -DUSE_C10D_NCCL build/build.ninja

  fails cmake -S "$sources" -B no_zstd -DLOCKSTEP_LIBTORCH=none -DCMAKE_DISABLE_FIND_PACKAGE_zstd=ON
  said "cannot use the one of" "dependency zstd could not be found"
}

# With the LibTorch inside a Python package, and moved after the installation.
trial_cmake_installed() {
  local python
  python=$(conda_prefix peers)/bin/python
  enter_toolchain
  passes cmake -S "$sources" -B build -DPython_EXECUTABLE="$python"
  said "Lockstep uses LibTorch 2.14.1 in ${python%/bin/python}"
  passes cmake --build build
  passes cmake --install build --prefix installed
  rm -r build
  mv installed "moved here"
  CMAKE_PREFIX_PATH+=":$PWD/moved here"

  cp -R "$sources/examples/existing_c10d" project
  builds project
  LOCKSTEP_REQUIRE=all passes cases
  said "out of 5"

  make_old_libtorch
  fails cmake -S project -B refused -DLOCKSTEP_LIBTORCH="$PWD/old"
  said "is 2.9, and Lockstep needs 2.10 or later."
  sed -i 's/MINOR 9/MINOR 11/' old/include/torch/headeronly/version.h
  echo _ZN4c10d16ProcessGroupGloo >old/lib/libtorch_cpu.so
  fails cmake -S project -B refused
  said "This Lockstep was built with LibTorch 2.14"
  fails cmake -S project -B old_abi -DCMAKE_CXX_FLAGS=-D_GLIBCXX_USE_CXX11_ABI=0
  said "build without _GLIBCXX_USE_CXX11_ABI=0"

  rm -r build
  from_page cmake CMakeLists.txt | sed 's/^add_subdirectory.*/find_package(lockstep REQUIRED)/' >CMakeLists.txt
  from_page primer mean_test.cc >mean_test.cc
  builds .
  LOCKSTEP_REQUIRE=all passes cases
  said "out of 2"
  passes ls build/lockstep_precompiled/*/lockstep_precompiled.h.gch
}

# FetchContent, an optimised build, a static GoogleTest of the project's own, and
# what CTest makes of each verdict.
trial_cmake_verdicts() {
  local googletest=${GOOGLETEST_SOURCES:-/usr/src/googletest}
  [[ -d $googletest ]] || die "install the package googletest, or set GOOGLETEST_SOURCES to its sources"
  enter_toolchain
  builds "$here/verdicts" -DARCHIVE="$archive" -DGOOGLETEST="$googletest" -DCMAKE_BUILD_TYPE=Release
  fails cases
  said "12 tests failed out of 18" "empty.NOT_LISTED (Failed)" "this program has no tests" \
    "Verdict.LeavesAGlobalMockUnmet (Failed)" \
    "Verdict.FailsAndPrintsASkip (Failed)" "Verdict.ExitsWith0 (Failed)" \
    "Verdict.ExitsAsIfSkipped (Failed)" "unbuilt.NOT_LISTED (Failed)" \
    "Verdict.Skips (Skipped)" "Verdict.IsAlone (Skipped)" "Verdict.NeedsGpus (Skipped)"
  fails cases -L two -LE 'gpu|standalone'
  said "1 tests failed out of 1" "Is it built"
  LOCKSTEP_STANDALONE=1 passes cases -L standalone -E NOT_LISTED
  said "Verdict.IsAlone" " Passed " "out of 1"
  LOCKSTEP_REQUIRE=gpus fails cases -L gpu -E NOT_LISTED
  said "1 tests failed out of 1"
}
