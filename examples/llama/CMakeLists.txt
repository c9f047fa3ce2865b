add_executable(llama checkpoint.cpp config.cpp main.cpp model.cpp)
target_include_directories(llama SYSTEM PRIVATE ${CUDA_ROOT}/include ${JSON_INCLUDE_DIR})
target_link_libraries(llama PRIVATE warpfuse::warpfuse fmt::fmt ${CMAKE_DL_LIBS})
