# Makes a CMake library of each lockstep_library in the BUILD files, so that no
# source is listed twice. Relies on the layout that buildifier gives them.
#
# A public //framework/x:name becomes lockstep::name. Any other library that it
# needs is named after its whole label, as in lockstep::internal_x_name.

# Sets `result` to the strings in the list `attribute` of the text `rule`.
function(_lockstep_read_list result rule attribute)
  set(items "")
  if(rule MATCHES "\n    ${attribute} = \\[([^]]*)\\],\n")
    string(REGEX MATCHALL "\"[^\"]+\"" items "${CMAKE_MATCH_1}")
    string(REPLACE "\"" "" items "${items}")
  elseif(rule MATCHES "\n    ${attribute} = ")
    message(FATAL_ERROR "CMake can read ${attribute} only as a plain list:${rule}")
  endif()
  set(${result} "${items}" PARENT_SCOPE)
endfunction()

# Sets `result` to the labels in the list `attribute`, each with its package.
function(_lockstep_read_labels result package rule attribute)
  _lockstep_read_list(labels "${rule}" ${attribute})
  list(TRANSFORM labels REPLACE "^:" "//${package}:")
  set(${result} "${labels}" PARENT_SCOPE)
endfunction()

# Sets `package` and `name` to the two parts of `label`.
function(_lockstep_split_label label)
  string(REGEX MATCH "^//([^:]+)" match "${label}")
  set(package "${CMAKE_MATCH_1}" PARENT_SCOPE)
  string(REGEX MATCH "[^:/]+$" match "${label}")
  set(name "${match}" PARENT_SCOPE)
endfunction()

# Sets `result` to the text of a package's BUILD file, without its comments.
function(_lockstep_read_package result package)
  set(file "${PROJECT_SOURCE_DIR}/${package}/BUILD.bazel")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  file(READ "${file}" text)
  string(REGEX REPLACE "#[^\n]*" "" text "${text}")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

# Sets `result` to the text of a lockstep_library, and `is_public`.
function(_lockstep_read_rule result package name)
  set(file "${PROJECT_SOURCE_DIR}/${package}/BUILD.bazel")
  _lockstep_read_package(text ${package})
  if(NOT text MATCHES "\nlockstep_library\\(\n    name = \"${name}\",\n[^)]*\\)")
    message(FATAL_ERROR "${file} has no lockstep_library named ${name}.")
  endif()
  set(rule "${CMAKE_MATCH_0}")
  string(REGEX MATCHALL "\n    [a-z_]+ =" attributes "${rule}")
  list(FILTER attributes EXCLUDE REGEX
    " (name|srcs|hdrs|deps|implementation_deps|local_defines|optimize|alwayslink|testonly|visibility) ")
  if(attributes)
    message(FATAL_ERROR "CMake does not know an attribute of ${name} in ${file}:${attributes}")
  endif()

  set(is_public OFF PARENT_SCOPE)
  if(rule MATCHES "//visibility:public" OR package STREQUAL "framework")
    set(is_public ON PARENT_SCOPE)
  endif()
  set(${result} "${rule}" PARENT_SCOPE)
endfunction()

# Adds the libraries in the list `attribute` of `rule`. Sets `result` to their
# targets, and `is_missing` if one of them needs a LibTorch and there is none.
function(_lockstep_add_deps result package rule attribute)
  _lockstep_read_labels(labels ${package} "${rule}" ${attribute})
  set(targets "")
  foreach(label IN LISTS labels)
    _lockstep_add_library(target ${label})
    if(NOT target)
      set(is_missing ON PARENT_SCOPE)
    endif()
    list(APPEND targets ${target})
  endforeach()
  set(${result} "${targets}" PARENT_SCOPE)
endfunction()

# Adds the library `label`, after all that it needs. Sets `result` to its target,
# or to nothing if it needs a LibTorch and there is none.
function(_lockstep_add_library result label)
  _lockstep_split_label(${label})
  set(${result} "" PARENT_SCOPE)
  if(package STREQUAL "third_party")
    string(REPLACE cpptrace internal_cpptrace target lockstep::${name})
    if(TARGET ${target})
      set(${result} ${target} PARENT_SCOPE)
    endif()
    return()
  endif()

  _lockstep_read_rule(rule ${package} ${name})
  if(NOT is_public)
    string(REGEX REPLACE "^framework(/internal)?" internal name "${package}/${name}")
    string(MAKE_C_IDENTIFIER "${name}" name)
  endif()
  set(target lockstep_${name})
  if(TARGET ${target})
    get_target_property(owner ${target} LOCKSTEP_PACKAGE)
    if(NOT owner STREQUAL package)
      message(FATAL_ERROR "${label} and a library in //${owner} would both be named ${target}.")
    endif()
    set(${result} ${target} PARENT_SCOPE)
    return()
  endif()
  set(is_missing OFF)
  _lockstep_add_deps(deps ${package} "${rule}" deps)
  _lockstep_add_deps(implementation_deps ${package} "${rule}" implementation_deps)
  if(is_missing)
    return()
  endif()

  # What others link: the headers, the archive if there is one, and the deps.
  add_library(${target} INTERFACE)
  if(is_public)
    add_library(lockstep::${name} ALIAS ${target})
  endif()
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} LOCKSTEP_PACKAGE ${package})
  target_link_libraries(${target} INTERFACE lockstep_headers ${deps})
  set_property(GLOBAL APPEND PROPERTY LOCKSTEP_TARGETS ${target})
  _lockstep_read_list(headers "${rule}" hdrs)
  list(TRANSFORM headers PREPEND ${package}/)
  set_property(GLOBAL APPEND PROPERTY LOCKSTEP_HEADERS ${headers})

  if(rule MATCHES "\n    srcs = ")
    _lockstep_add_archive(${name} ${package} "${rule}" ${deps} ${implementation_deps})
    set(archive ${target}_archive)
    if(rule MATCHES "\n    alwayslink = True")
      # Without TARGET_NAME, an installation would not rename it.
      set(archive "$<LINK_LIBRARY:WHOLE_ARCHIVE,$<TARGET_NAME:${archive}>>")
    endif()
    target_link_libraries(${target} INTERFACE "${archive}")
  endif()
  set(${result} ${target} PARENT_SCOPE)
endfunction()

# The arguments after `rule` are the targets that it links.
function(_lockstep_add_archive name package rule)
  set(archive lockstep_${name}_archive)
  _lockstep_read_list(sources "${rule}" srcs)
  list(TRANSFORM sources PREPEND ${package}/)
  add_library(${archive} STATIC ${sources})
  target_link_libraries(${archive} PRIVATE lockstep_headers ${ARGN})
  _lockstep_read_list(macros "${rule}" local_defines)
  target_compile_definitions(${archive} PRIVATE ${macros})
  # The harness runs in every rank of every test, also without a build type.
  if(rule MATCHES "\n    optimize = True")
    target_compile_options(${archive} PRIVATE $<$<CONFIG:>:-O1>)
  else()
    target_compile_options(${archive} PRIVATE $<$<CONFIG:>:-Og>)
  endif()
  # A report has a second to find the lines of its frames, and needs none of ours.
  target_compile_options(${archive} PRIVATE $<$<NOT:$<BOOL:${LOCKSTEP_DEBUG_INFO}>>:-g0>)
  set_target_properties(${archive} PROPERTIES
    OUTPUT_NAME lockstep_${name}
    EXPORT_NAME internal_${name}_archive
    POSITION_INDEPENDENT_CODE ON
    # Hidden in a shared library, a second copy of the checker would check nothing.
    CXX_VISIBILITY_PRESET default
    VISIBILITY_INLINES_HIDDEN OFF
    UNITY_BUILD ON
    UNITY_BUILD_BATCH_SIZE 0
    # The project's own ways are not meant for these sources.
    COMPILE_WARNING_AS_ERROR OFF
    CXX_SCAN_FOR_MODULES OFF)
  if(NOT PROJECT_IS_TOP_LEVEL)
    target_compile_options(${archive} PRIVATE -w)
  endif()
  if(NOT LOCKSTEP_INSTALL)
    set_target_properties(${archive} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
  set_property(GLOBAL APPEND PROPERTY LOCKSTEP_TARGETS ${archive})
endfunction()

# A prefix that gives one library may also hold another version of one that the
# project builds itself. Every target links lockstep_headers first.
function(_lockstep_put_own_headers_first)
  get_property(targets GLOBAL PROPERTY LOCKSTEP_DEPENDENCIES)
  foreach(target IN LISTS targets)
    get_target_property(is_imported ${target} IMPORTED)
    if(NOT is_imported)
      target_include_directories(lockstep_headers SYSTEM INTERFACE
        "$<BUILD_INTERFACE:$<TARGET_PROPERTY:${target},INTERFACE_INCLUDE_DIRECTORIES>>")
    endif()
  endforeach()
endfunction()

function(_lockstep_add_libraries)
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/include")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/framework" "${PROJECT_BINARY_DIR}/include/lockstep" SYMBOLIC)
  # In a Bazel workspace, //... would find our BUILD files through that link.
  file(TOUCH "${PROJECT_BINARY_DIR}/include/DONT_FOLLOW_SYMLINKS_WHEN_TRAVERSING_THIS_DIRECTORY_VIA_A_RECURSIVE_TARGET_PATTERN")
  add_library(lockstep_headers INTERFACE)
  set_target_properties(lockstep_headers PROPERTIES EXPORT_NAME internal_headers)
  target_compile_features(lockstep_headers INTERFACE cxx_std_20)
  target_include_directories(lockstep_headers SYSTEM INTERFACE
    "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  _lockstep_put_own_headers_first()
  set_property(GLOBAL PROPERTY LOCKSTEP_TARGETS lockstep_headers)

  # Public libraries lie no deeper than this.
  file(GLOB files RELATIVE "${PROJECT_SOURCE_DIR}" framework/BUILD.bazel framework/*/BUILD.bazel)
  list(REMOVE_ITEM files framework/e2e/BUILD.bazel)
  foreach(file IN LISTS files)
    cmake_path(GET file PARENT_PATH package)
    file(READ "${file}" text)
    string(REGEX MATCHALL "\nlockstep_library\\(\n    name = \"[a-z_]+" names "${text}")
    list(TRANSFORM names REPLACE "^.*\"" "")
    foreach(name IN LISTS names)
      _lockstep_read_rule(rule ${package} ${name})
      if(is_public)
        _lockstep_add_library(target //${package}:${name})
      endif()
    endforeach()
  endforeach()
endfunction()
