# Makes lockstep::libtorch and lockstep::gloo.
#
# LibTorch's own package file is not loaded: it does not say which distributed
# parts there are, and that of a CUDA build fails without nvcc.

function(_lockstep_search_libtorch result)
  set(hints "")
  if(TARGET torch_cpu)
    get_target_property(library torch_cpu LOCATION)
    cmake_path(GET library PARENT_PATH folder)
    list(APPEND hints "${folder}/..")
  endif()
  # torch.utils.cmake_prefix_path is <root>/share/cmake, and Torch_DIR is below it.
  cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST inherited)
  foreach(folder IN LISTS Torch_DIR Torch_ROOT CMAKE_PREFIX_PATH inherited)
    string(REGEX REPLACE "/share/cmake(/Torch)?/*$" "" folder "${folder}")
    list(APPEND hints "${folder}")
  endforeach()
  foreach(folder IN LISTS hints _lockstep_built_with_folder)
    if(EXISTS "${folder}/lib/libtorch_cpu.so")
      set(${result} "${folder}" PARENT_SCOPE)
      return()
    endif()
  endforeach()

  find_program(python NAMES ${Python_EXECUTABLE} ${Python3_EXECUTABLE} python3 python NO_CACHE)
  execute_process(
    COMMAND "${python}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# Sets `result` to the folders with CUDA's and NCCL's headers, or to nothing.
function(_lockstep_search_cuda_headers result root macros)
  # A Python package has NVIDIA's packages beside it.
  file(GLOB wheels "${root}/../nvidia/*")
  set(headers cuda_runtime.h crt/host_defines.h cublas_v2.h cusparse.h cusolverDn.h)
  if("USE_C10D_NCCL" IN_LIST macros)
    list(APPEND headers nccl.h)
  endif()
  set(folders "")
  foreach(header IN LISTS headers)
    unset(folder)
    find_path(folder ${header} NO_CACHE
      HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ${wheels} "${root}" PATHS /usr/local/cuda
      PATH_SUFFIXES include targets/x86_64-linux/include)
    if(NOT folder)
      message(WARNING "The LibTorch in ${root} is a CUDA build, but ${header} was not found, so tests that need a GPU will skip: set CUDA_HOME to run them.")
      set(${result} "" PARENT_SCOPE)
      return()
    endif()
    list(APPEND folders "${folder}")
  endforeach()
  set(${result} "${folders}" PARENT_SCOPE)
endfunction()

# Sets `problem` to a sentence if that fails.
function(_lockstep_find_libtorch)
  string(STRIP "${LOCKSTEP_LIBTORCH}" root)
  string(TOLOWER "${root}" word)
  if(word MATCHES "^(none|no|off|false|0)$")
    return()
  elseif(root STREQUAL "")
    _lockstep_search_libtorch(root)
  endif()
  if(root STREQUAL "")
    set(problem "Lockstep found no LibTorch: set LOCKSTEP_LIBTORCH to the folder with its include/ and lib/, or to \"none\" to do without." PARENT_SCOPE)
    return()
  endif()
  file(REAL_PATH "${root}" root BASE_DIRECTORY "${CMAKE_SOURCE_DIR}" EXPAND_TILDE)

  cmake_path(SET third_party NORMALIZE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../third_party")
  execute_process(COMMAND bash "${third_party}/inspect_libtorch.sh" "${root}" RESULT_VARIABLE status
    OUTPUT_VARIABLE macros OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_VARIABLE why ERROR_STRIP_TRAILING_WHITESPACE)
  if(NOT status EQUAL 0)
    set(problem "Lockstep cannot use this LibTorch. ${why}" PARENT_SCOPE)
    return()
  endif()
  string(REPLACE "\n" ";" macros "${macros}")
  list(POP_FRONT macros root version)

  set(folders "${root}/include" "${root}/include/torch/csrc/api/include")
  set(libraries torch torch_cpu c10)
  if("LOCKSTEP_TORCH_HAS_CUDA" IN_LIST macros)
    _lockstep_search_cuda_headers(cuda "${root}" "${macros}")
    if(cuda)
      list(APPEND folders ${cuda})
      list(APPEND libraries torch_cuda c10_cuda)
    else()
      list(REMOVE_ITEM macros LOCKSTEP_TORCH_HAS_CUDA USE_C10D_NCCL)
    endif()
  endif()

  list(JOIN macros ", " features)
  set(build "${version} (${features})")
  if(_lockstep_built_with AND NOT _lockstep_built_with STREQUAL build)
    set(problem "This Lockstep was built with LibTorch ${_lockstep_built_with}, and the one in ${root} is ${build}: install Lockstep again with that one." PARENT_SCOPE)
    return()
  endif()
  if(NOT lockstep_FIND_QUIETLY)
    message(STATUS "Lockstep uses LibTorch ${version} in ${root}")
  endif()

  list(TRANSFORM libraries REPLACE "^.+$" "lib\\0.so")
  list(TRANSFORM libraries PREPEND "${root}/lib/")
  add_library(lockstep::libtorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(lockstep::libtorch INTERFACE ${folders})
  target_compile_definitions(lockstep::libtorch INTERFACE ${macros})
  target_compile_features(lockstep::libtorch INTERFACE cxx_std_20)
  # libtorch_cuda registers its kernels as it loads; no symbol of it need be used.
  target_link_libraries(lockstep::libtorch INTERFACE -Wl,--push-state,--no-as-needed ${libraries} -Wl,--pop-state)
  set_target_properties(lockstep::libtorch PROPERTIES LOCKSTEP_FOLDER "${root}" LOCKSTEP_BUILD "${build}")

  add_library(lockstep::gloo INTERFACE IMPORTED GLOBAL)
  target_link_libraries(lockstep::gloo INTERFACE lockstep::libtorch)
  if(NOT EXISTS "${root}/include/gloo/context.h")
    target_include_directories(lockstep::gloo INTERFACE "${third_party}/gloo_declarations")
  endif()
endfunction()
