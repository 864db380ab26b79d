# For projects that build with CMake; see docs/cmake.md. Lockstep's own build and tests are Bazel's.

cmake_minimum_required(VERSION 3.24...4.4)

file(STRINGS MODULE.bazel version REGEX "^    version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(lockstep VERSION ${version} LANGUAGES CXX)

option(LOCKSTEP_INSTALL "Install Lockstep with the project" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_DEBUG_INFO "Let the build type give Lockstep's own code debug information" OFF)
option(LOCKSTEP_GPU_SUITES "Build those of Lockstep's suites that have GPU cases, for tools/gpu" OFF)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/libraries.cmake)
include(cmake/testing.cmake)

_lockstep_find_dependencies(problem)
if(problem)
  message(FATAL_ERROR "${problem}")
endif()
_lockstep_add_libraries()

if(LOCKSTEP_INSTALL)
  include(cmake/install.cmake)
endif()
if(LOCKSTEP_GPU_SUITES)
  include(cmake/suites.cmake)
endif()
