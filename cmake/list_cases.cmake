# Read by CTest as it starts: asks a test program for its cases, and adds them.

cmake_policy(VERSION 3.24)

# `entry` is one test of --lockstep_list. The rest comes from the caller's scope.
function(_lockstep_add_case entry)
  string(JSON name GET "${entry}" name)
  string(JSON ranks GET "${entry}" ranks)
  string(JSON gpus GET "${entry}" gpus)
  set(labels lockstep)
  if(gpus GREATER 0)
    list(APPEND labels gpu)
  endif()
  set(alone OFF)
  if(entry MATCHES "{\"topic\": \"standalone\"")
    list(APPEND labels standalone)
    set(alone ON)
  endif()
  if(ranks LESS 1)
    set(ranks 1)
  endif()

  # A filter cannot quote its own signs.
  string(REGEX REPLACE "[-:*;]" "?" filter "${name}")
  add_test("${target}.${name}" bash "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/run_case.sh"
    "${program}" ${arguments} "--gtest_filter=${filter}")
  set_tests_properties("${target}.${name}" PROPERTIES WORKING_DIRECTORY "${folder}"
    LABELS "${labels}" PROCESSORS ${ranks} RUN_SERIAL ${alone} SKIP_RETURN_CODE 77 ${properties})
endfunction()

# Sets `result` to all values that the caller's `properties` give `name`.
function(_lockstep_property result name)
  set(values "")
  set(previous "")
  foreach(word IN LISTS properties)
    if(previous STREQUAL name)
      list(APPEND values "${word}")
    endif()
    set(previous "${word}")
  endforeach()
  set(${result} "${values}" PARENT_SCOPE)
endfunction()

# Tests that fail, so that the other programs still run. There is one for each set
# of labels that a case may have, so that no choice by label can miss them all.
function(_lockstep_add_failures why)
  _lockstep_property(own_labels LABELS)
  foreach(suffix "" .gpu .standalone .gpu.standalone)
    string(REPLACE "." ";" labels "lockstep${suffix}")
    list(APPEND labels ${own_labels})
    add_test("${target}.NOT_LISTED${suffix}" bash -c [[printf '%s\n' "$0" && exit 1]] "${why}")
    set_tests_properties("${target}.NOT_LISTED${suffix}" PROPERTIES LABELS "${labels}")
  endforeach()
endfunction()

function(_lockstep_list_cases target program folder arguments properties)
  _lockstep_property(variables ENVIRONMENT)
  # env would take a path with an equals sign for a variable.
  execute_process(COMMAND env ${variables} bash -c [[exec "$0" "$@"]] "${program}" ${arguments} --lockstep_list
    WORKING_DIRECTORY "${folder}" TIMEOUT 120 RESULT_VARIABLE status OUTPUT_VARIABLE listing ERROR_VARIABLE errors)
  if(NOT status EQUAL 0 OR NOT listing MATCHES "{\"tests\": \\[\n")
    _lockstep_add_failures("${program} did not list its tests (${status}). Is it built, and does its main call lockstep::Init?\n${errors}")
    return()
  endif()

  # These would break a CMake list. JSON has a semicolon only in strings, and no raw control character.
  string(ASCII 1 open)
  string(ASCII 2 close)
  string(REPLACE ";" "\\u003b" listing "${listing}")
  string(REPLACE "[" "${open}" listing "${listing}")
  string(REPLACE "]" "${close}" listing "${listing}")
  string(REGEX MATCHALL "\n  {\"name\": [^\n]*}" entries "${listing}")
  foreach(entry IN LISTS entries)
    string(REPLACE "${open}" "[" entry "${entry}")
    string(REPLACE "${close}" "]" entry "${entry}")
    _lockstep_add_case("${entry}")
  endforeach()
endfunction()
