# The functions with which a project adds its tests.

# lockstep_add_test(<name> [NO_TORCH] SOURCES <file>... [LIBRARIES <target>...]
#                   [ARGS <argument>...] [PROPERTIES <name> <value>...])
#
# A test program that has Lockstep, GoogleTest, gMock, LibTorch and a
# main, with its cases in CTest. A main in SOURCES takes the place of ours, and
# must call lockstep::Init. ARGS and PROPERTIES are those of lockstep_discover_tests.
#
# With GCC, the headers of gMock and LibTorch are precompiled, wherever that only
# changes the order of includes. CMAKE_DISABLE_PRECOMPILE_HEADERS turns this off.
function(lockstep_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg NO_TORCH "" "SOURCES;LIBRARIES;ARGS;PROPERTIES")
  if(DEFINED arg_UNPARSED_ARGUMENTS OR NOT arg_SOURCES)
    message(FATAL_ERROR "lockstep_add_test(${name}) takes its files after SOURCES.")
  elseif(arg_NO_TORCH)
    set(harness lockstep::lockstep)
    set(header plain.h)
  elseif(TARGET lockstep::torch)
    set(harness lockstep::torch)
    set(header torch.h)
  else()
    message(FATAL_ERROR "This Lockstep was built without LibTorch: give lockstep_add_test(${name}) NO_TORCH, or set LOCKSTEP_LIBTORCH for Lockstep's build.")
  endif()
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} ${harness} lockstep::main)
  # So that stacks show every caller, with file and line, in any build type.
  target_compile_options(${name} PRIVATE -fno-optimize-sibling-calls "$<$<NOT:$<CONFIG:Debug,RelWithDebInfo>>:-g1>")
  _lockstep_register(${name} "${arg_ARGS}" "${arg_PROPERTIES}")

  # This function has Lockstep's policies, under which CMake scans every source for modules.
  if(CMAKE_MINIMUM_REQUIRED_VERSION VERSION_LESS 3.28 AND NOT DEFINED CMAKE_CXX_SCAN_FOR_MODULES)
    set_property(TARGET ${name} PROPERTY CXX_SCAN_FOR_MODULES OFF)
  endif()
  # A launcher of the project's own, such as ccache, is left in charge.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT CMAKE_CXX_COMPILER_LAUNCHER AND NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    cmake_path(SET folder NORMALIZE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../framework/internal/precompiled")
    set_property(TARGET ${name} PROPERTY CXX_COMPILER_LAUNCHER
      "${folder}/cmake_launcher.sh" "${folder}/${header}" "${CMAKE_BINARY_DIR}/lockstep_precompiled")
  endif()
endfunction()

# lockstep_discover_tests(<target> [ARGS <argument>...] [PROPERTIES <name> <value>...])
#
# Gives CTest each case of a test program, as <target>.<case>. The program gets
# ARGS, and each case PROPERTIES. CTest asks the program for its cases on every
# run, so the list is never out of date.
function(lockstep_discover_tests target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "ARGS;PROPERTIES")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "lockstep_discover_tests(${target}) takes ARGS and PROPERTIES, and got: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  _lockstep_register(${target} "${arg_ARGS}" "${arg_PROPERTIES}")
endfunction()

# An item of these lists may be a list itself. So they stay in quotes until they are used.
function(_lockstep_register target arguments properties)
  list(LENGTH properties count)
  math(EXPR is_odd "${count} % 2")
  if(is_odd)
    message(FATAL_ERROR "The PROPERTIES of ${target} must be pairs of a name and a value, with a list in quotes, and are: ${properties}")
  elseif(NOT CMAKE_TESTING_ENABLED)
    message(FATAL_ERROR "CTest would not see the tests of ${target}: call enable_testing() before, in your top CMakeLists.txt.")
  endif()

  set(script "${CMAKE_CURRENT_BINARY_DIR}/${target}_cases")
  file(GENERATE OUTPUT "${script}-$<CONFIG>.cmake" CONTENT
"include([==[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/list_cases.cmake]==])
_lockstep_list_cases([==[${target}]==] [==[$<TARGET_FILE:${target}>]==] [==[${CMAKE_CURRENT_BINARY_DIR}]==]
  [==[${arguments}]==] [==[${properties}]==])
")
  get_property(has_several GLOBAL PROPERTY GENERATOR_IS_MULTI_CONFIG)
  if(has_several)
    file(WRITE "${script}.cmake"
"if(NOT CTEST_CONFIGURATION_TYPE)
  message(FATAL_ERROR \"This build has several configurations: name one, as in ctest -C Release.\")
endif()
set(script [==[${script}]==])
include(\"\${script}-\${CTEST_CONFIGURATION_TYPE}.cmake\")
")
  else()
    file(GENERATE OUTPUT "${script}.cmake" CONTENT "include([==[${script}-$<CONFIG>.cmake]==])\n")
  endif()
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${script}.cmake")
endfunction()
