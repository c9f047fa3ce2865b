# CUB's device algorithms do not compile in NVRTC, so nvcc builds src/cuda/cub ahead of time. This
# sets `cub_object`, and `cub_libraries` to what that needs. CMake's own CUDA language would ask
# the same of every parent project, and expects a toolkit's layout, which the wheels lack.

find_program(WARPFUSE_NVCC nvcc REQUIRED NO_DEFAULT_PATH
  PATHS ${CUDA_ROOT} ${cuda_wheels} PATH_SUFFIXES bin)
cmake_path(GET WARPFUSE_NVCC PARENT_PATH nvcc_folder)
# The static runtime opens the driver on its first call, so the library loads where there is none.
find_library(WARPFUSE_CUDART cudart_static REQUIRED NO_DEFAULT_PATH
  PATHS ${nvcc_folder}/../lib64 ${nvcc_folder}/../lib)
set(cub_libraries ${WARPFUSE_CUDART} rt)

set(cub_object ${PROJECT_BINARY_DIR}/cub_kernels.o)
file(GLOB cub_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/cub/*)
add_custom_command(
  OUTPUT ${cub_object}
  COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${WARPFUSE_NVCC} -std=c++20 -O2
          -ccbin ${CMAKE_CXX_COMPILER} -allow-unsupported-compiler
          -Xcompiler=-include,cuda/cub/hide_glibc_rsqrt.hpp
          -Xcompiler=-fPIC,-fvisibility=hidden -Xfatbin=-compress-all -DCCCL_DISABLE_NVTX
          # Not -gencode, which ccache takes for -g, and then caches for this folder alone.
          --generate-code=arch=compute_80,code=sm_80 --generate-code=arch=compute_90,code=sm_90
          --generate-code=arch=compute_100,code=[sm_100,sm_120,compute_100]  # PTX for later GPUs
          -I${PROJECT_SOURCE_DIR}/src -c ${PROJECT_SOURCE_DIR}/src/cuda/cub/kernels.cu
          -o ${cub_object}
  DEPENDS ${cub_sources} ${PROJECT_SOURCE_DIR}/src/graph/row_methods.hpp ${WARPFUSE_NVCC}
  COMMENT "Building CUB's kernels"
  VERBATIM)
