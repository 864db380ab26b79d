# Installs the libraries, their headers and what find_package(lockstep) reads.

include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/lockstep")

get_property(targets GLOBAL PROPERTY LOCKSTEP_TARGETS)
install(TARGETS ${targets} EXPORT lockstep)
install(EXPORT lockstep NAMESPACE lockstep:: FILE targets.cmake DESTINATION "${package_dir}")

get_property(headers GLOBAL PROPERTY LOCKSTEP_HEADERS)
foreach(header IN LISTS headers)
  cmake_path(GET header PARENT_PATH folder)
  string(REGEX REPLACE "^framework" lockstep folder "${folder}")
  install(FILES ${header} DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/${folder}")
endforeach()

# These find each other as they do in the source tree.
install(DIRECTORY cmake third_party DESTINATION "${package_dir}" USE_SOURCE_PERMISSIONS
  FILES_MATCHING REGEX "/(abseil\\.bzl|(dependencies|libtorch|testing|list_cases)\\.cmake|[^/]*\\.(sh|h|txt))$")
install(DIRECTORY framework/internal/precompiled DESTINATION "${package_dir}/framework/internal" USE_SOURCE_PERMISSIONS
  FILES_MATCHING REGEX "\\.(awk|sh|h)$")

set(libtorch_build "")
set(libtorch_folder "")
if(TARGET lockstep::libtorch)
  get_target_property(libtorch_build lockstep::libtorch LOCKSTEP_BUILD)
  get_target_property(libtorch_folder lockstep::libtorch LOCKSTEP_FOLDER)
endif()
configure_file(cmake/lockstep-config.cmake.in package/lockstep-config.cmake @ONLY)
write_basic_package_version_file(package/lockstep-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${package_dir}")
