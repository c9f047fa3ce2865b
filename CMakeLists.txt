cmake_minimum_required(VERSION 3.25)
project(warpfuse VERSION 0.1.0 LANGUAGES CXX)

# The module and the tests need wheels, so by default they wait for a Python environment.
set(developing OFF)
if(PROJECT_IS_TOP_LEVEL AND Python_EXECUTABLE)
  set(developing ON)
endif()
option(WARPFUSE_PYTHON "Build the Python module" ${developing})
option(WARPFUSE_TESTS "Build the tests" ${developing})
option(WARPFUSE_PROGRAMS "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET default)  # a parent project may hide its own symbols
if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)  # the build folder can be moved
if(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O2)
endif()
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
# The reference evaluator rounds alike on every processor, whatever a parent project's flags.
add_compile_options(-fno-fast-math -ffp-contract=off)

include(cmake/dependencies.cmake)
include(cmake/cub.cmake)

# Generates `output`, which defines `function` (declared in `include`) to return the other files.
function(warpfuse_embed_headers output function include)
  set(script ${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DOUTPUT=${output} -DFUNCTION=${function} -DINCLUDE=${include}
            "-DHEADERS=${ARGN}" -P ${script}
    DEPENDS ${ARGN} ${script}
    VERBATIM)
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS src/kernels/*.cuh)
warpfuse_embed_headers(device_headers.cpp warpfuse::device_headers kernels/headers.hpp
  ${device_headers})

add_library(warpfuse SHARED ${sources} device_headers.cpp ${cub_object})
add_library(warpfuse::warpfuse ALIAS warpfuse)
# With CMAKE_UNITY_BUILD, each folder of src is one translation unit.
set_target_properties(warpfuse PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  string(REGEX REPLACE ".*/src/([^/]+)/.*" "\\1" folder ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
target_include_directories(warpfuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(warpfuse PUBLIC cxx_std_20)
target_link_libraries(warpfuse PRIVATE $<BUILD_INTERFACE:warpfuse_internals> ${cub_libraries})
# Our CUDA runtime must not stand in for the one that a program or PyTorch has.
target_link_options(warpfuse PRIVATE LINKER:--exclude-libs,libcudart_static.a)
# Internal symbols stay visible for the tests; these flags keep calls between them direct.
target_compile_options(warpfuse PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden)
target_link_options(warpfuse PRIVATE LINKER:-Bsymbolic-functions LINKER:--no-undefined)
target_precompile_headers(warpfuse PRIVATE ${common_headers})
# Without optimisation, a precompiled fmt leaves __OPTIMIZE__ defined, which breaks Eigen's intrinsics.
set_source_files_properties(src/cpu/matmul.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
# dlopen searches the caller's run path, which is how NVRTC and cuBLASLt are found: where the build
# found them, or beside the installed package in NVIDIA's wheels. A wheel's build leaves nothing.
set(run_path $ORIGIN $ORIGIN/warpfuse $ORIGIN/../nvidia/cu13/lib)
if(NOT SKBUILD)
  list(APPEND run_path ${cuda_library_dirs})
endif()
set_target_properties(warpfuse PROPERTIES
  BUILD_RPATH "$ORIGIN;${cuda_library_dirs}" INSTALL_RPATH "${run_path};/usr/local/cuda/lib64")

# A copy of fmt goes with the library, so that the two run on a machine that lacks it.
set(bundled_libraries "")
if(fmt_target STREQUAL fmt::fmt)
  set(bundled_libraries ${PROJECT_BINARY_DIR}/$<TARGET_SONAME_FILE_NAME:fmt::fmt>)
  add_custom_command(TARGET warpfuse POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_SONAME_FILE:fmt::fmt> ${bundled_libraries})
endif()

include(cmake/install.cmake)

# Each examples/NAME.cpp and bench/NAME.cpp is the target NAME, built into the same folder name.
function(warpfuse_add_programs folder)
  file(GLOB programs CONFIGURE_DEPENDS ${folder}/*.cpp)
  foreach(program IN LISTS programs)
    cmake_path(GET program STEM name)
    add_executable(${name} ${program})
    target_link_libraries(${name} PRIVATE warpfuse ${ARGN})
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${folder})
  endforeach()
endfunction()

if(WARPFUSE_PROGRAMS)
  warpfuse_add_programs(examples fmt::fmt)
  warpfuse_add_programs(bench warpfuse_internals)
  file(GLOB example_projects CONFIGURE_DEPENDS examples/*/CMakeLists.txt)
  foreach(list_file IN LISTS example_projects)
    cmake_path(GET list_file PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endif()
if(WARPFUSE_PYTHON)
  add_subdirectory(python)
endif()
if(WARPFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
