# Finds what the library needs, in the Python environment's wheels (pyproject.toml lists them) or
# on the system, and gathers it in the target warpfuse_internals.

set(python_path "")
if(WARPFUSE_PYTHON OR Python_EXECUTABLE)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
  # All of sys.path, because pip's isolated builds keep their packages outside site-packages.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE python_path
    COMMAND_ERROR_IS_FATAL ANY)
endif()
foreach(folder cmeel.prefix nanobind nlohmann_json tvm_ffi)
  list(TRANSFORM python_path APPEND /${folder} OUTPUT_VARIABLE prefixes)
  list(APPEND CMAKE_PREFIX_PATH ${prefixes})
endforeach()

find_package(Threads REQUIRED)
if(NOT TARGET Eigen3::Eigen)  # a parent project may have its own
  find_package(Eigen3 3.4 REQUIRED NO_MODULE)
endif()
if(NOT TARGET fmt::fmt)
  find_package(fmt 9 REQUIRED)
endif()
# A static fmt is seldom fit to go into a shared library.
get_target_property(fmt_type fmt::fmt TYPE)
set(fmt_target fmt::fmt-header-only)
if(fmt_type STREQUAL SHARED_LIBRARY)
  set(fmt_target fmt::fmt)
endif()
find_path(WARPFUSE_JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)
if(WARPFUSE_PYTHON OR WARPFUSE_TESTS)
  find_path(WARPFUSE_DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)
endif()

# CUDA 13, from a toolkit or else from NVIDIA's wheels. Nothing links against its shared libraries.
list(TRANSFORM python_path APPEND /nvidia/cu13 OUTPUT_VARIABLE cuda_wheels)
find_path(WARPFUSE_CUDA_ROOT NAMES lib64/libnvrtc.so.13 lib/libnvrtc.so.13 REQUIRED NO_DEFAULT_PATH
  PATHS ENV CUDA_HOME /usr/local/cuda ${cuda_wheels})

# A parent project shares the cache, so only names outside it go without the prefix.
set(CUDA_ROOT ${WARPFUSE_CUDA_ROOT})
set(JSON_INCLUDE_DIR ${WARPFUSE_JSON_INCLUDE_DIR})
set(cuda_library_dirs ${CUDA_ROOT}/lib64 ${CUDA_ROOT}/lib)

add_library(warpfuse_internals INTERFACE)
target_include_directories(warpfuse_internals INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(warpfuse_internals SYSTEM INTERFACE
  ${CUDA_ROOT}/include ${WARPFUSE_DLPACK_INCLUDE_DIR} ${JSON_INCLUDE_DIR})
target_compile_definitions(warpfuse_internals INTERFACE WARPFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(warpfuse_internals INTERFACE
  ${fmt_target} Eigen3::Eigen Threads::Threads ${CMAKE_DL_LIBS})

# Precompiled, since parsing them is most of the work for a small source file.
set(common_headers
  <algorithm> <cmath> <functional> <map> <memory> <mutex> <numeric> <optional> <ranges> <span>
  <string> <unordered_map> <variant> <vector> <fmt/format.h> <fmt/ranges.h>)
