# Makes a program of each suite_test in the BUILD files that names its `gpus`, as
# libraries.cmake does for the libraries. The programs go into suites/ in the
# build folder, and suites.txt there lists them. tools/gpu builds and runs them.

# Adds the target `label` below //suites after all that it needs, and sets
# `result` to its name.
function(_lockstep_add_suite_target result label)
  _lockstep_split_label(${label})
  set(target suites_${name})
  set(${result} ${target} PARENT_SCOPE)
  if(TARGET ${target})
    return()
  endif()

  _lockstep_read_package(text ${package})
  if(NOT text MATCHES "\n(suite_test|suite_library|cc_library)\\(\n    name = \"${name}\",(\n    [^\n]*)*\n")
    message(FATAL_ERROR "CMake cannot read ${label}.")
  endif()
  set(rule "${CMAKE_MATCH_0}")
  set(kind ${CMAKE_MATCH_1})
  _lockstep_read_list(sources "${rule}" srcs)
  list(TRANSFORM sources PREPEND ${package}/)
  _lockstep_read_labels(labels ${package} "${rule}" deps)
  set(deps lockstep::torch)
  foreach(dep IN LISTS labels)
    if(dep MATCHES "^//suites/")
      _lockstep_add_suite_target(dep ${dep})
    else()
      _lockstep_add_library(dep ${dep})
    endif()
    list(APPEND deps ${dep})
  endforeach()

  if(NOT sources)
    add_library(${target} INTERFACE)
    target_link_libraries(${target} INTERFACE ${deps})
    return()
  elseif(kind STREQUAL suite_test)
    add_executable(${target} ${sources})
    # lockstep::abseil has only the parts that the libraries use.
    list(APPEND deps lockstep::main absl::flat_hash_map)
  else()
    add_library(${target} STATIC ${sources})
  endif()
  target_link_libraries(${target} PUBLIC ${deps})
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_compile_options(${target} PRIVATE -w -g1 -fno-optimize-sibling-calls)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/suites"
    UNITY_BUILD ON
    UNITY_BUILD_BATCH_SIZE 0
    CXX_SCAN_FOR_MODULES OFF)
endfunction()

function(_lockstep_add_suites)
  if(NOT TARGET lockstep::torch)
    message(FATAL_ERROR "The suites need LibTorch, and LOCKSTEP_LIBTORCH is \"${LOCKSTEP_LIBTORCH}\".")
  endif()
  set(programs "")
  file(GLOB files RELATIVE "${PROJECT_SOURCE_DIR}" suites/*/BUILD.bazel)
  foreach(file IN LISTS files)
    cmake_path(GET file PARENT_PATH package)
    _lockstep_read_package(text ${package})
    string(REGEX MATCHALL "\nsuite_test\\((\n    [^\n]*)*\n    gpus = " rules "${text}")
    foreach(rule IN LISTS rules)
      string(REGEX MATCH "name = \"([a-z_]+)" name "${rule}")
      string(APPEND programs "${CMAKE_MATCH_1}\n")
      _lockstep_add_suite_target(target //${package}:${CMAKE_MATCH_1})
    endforeach()
  endforeach()
  file(WRITE "${PROJECT_BINARY_DIR}/suites.txt" "${programs}")
endfunction()

_lockstep_add_suites()
