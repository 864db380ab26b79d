cmake_minimum_required(VERSION 3.24)
project(verdicts CXX)

add_subdirectory("${GOOGLETEST}" googletest)

include(FetchContent)
set(LOCKSTEP_LIBTORCH none)
FetchContent_Declare(lockstep URL "${ARCHIVE}")
FetchContent_MakeAvailable(lockstep)
enable_testing()

lockstep_add_test(verdicts NO_TORCH SOURCES verdicts.cc
  ARGS --lockstep_seed=7 PROPERTIES ENVIRONMENT "A=1;GTEST_FILTER=-*.IsLeftOut;GREETING=hello there")

file(WRITE "${PROJECT_BINARY_DIR}/empty.cc" "")
lockstep_add_test(empty NO_TORCH SOURCES "${PROJECT_BINARY_DIR}/empty.cc")

add_executable(unbuilt EXCLUDE_FROM_ALL verdicts.cc)
lockstep_discover_tests(unbuilt PROPERTIES LABELS "one;two")
