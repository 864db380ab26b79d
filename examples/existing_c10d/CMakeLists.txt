cmake_minimum_required(VERSION 3.24)
project(existing_c10d CXX)

find_package(lockstep REQUIRED)
enable_testing()

add_library(communicator SHARED communicator.cc)
target_link_libraries(communicator PUBLIC lockstep::gloo PRIVATE lockstep::checked)
# Gives reports this library's files and lines.
target_compile_options(communicator PRIVATE -g1)

lockstep_add_test(communicator_test SOURCES communicator_test.cc LIBRARIES communicator)
