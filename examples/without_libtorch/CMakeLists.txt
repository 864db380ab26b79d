cmake_minimum_required(VERSION 3.24)
project(without_libtorch CXX)

set(LOCKSTEP_LIBTORCH none)
add_subdirectory(../.. lockstep)
enable_testing()

lockstep_add_test(tickets_test NO_TORCH SOURCES tickets.cc tickets_test.cc)
