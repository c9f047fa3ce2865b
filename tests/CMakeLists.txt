find_package(GTest REQUIRED)
include(GoogleTest)

add_subdirectory(emulator)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
add_executable(warpfuse_tests ${test_sources})
target_include_directories(warpfuse_tests PRIVATE .)
target_link_libraries(warpfuse_tests PRIVATE
  warpfuse warpfuse_internals warpfuse_emulator GTest::gmock_main)
# Optimising the tests takes longer than it saves.
target_compile_options(warpfuse_tests PRIVATE -O0)
target_precompile_headers(warpfuse_tests PRIVATE ${common_headers} <random> <gmock/gmock.h>)

# Tests build these pages: their prose becomes comments around their examples.
foreach(page cpp extending)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../docs/${page}.md)
  file(READ ../docs/${page}.md manual)
  string(REPLACE "```cpp" "*/" manual "${manual}")
  string(REPLACE "```" "/*" manual "${manual}")
  file(CONFIGURE OUTPUT ${page}_examples.inc CONTENT "/* @manual@ */\n" @ONLY)
endforeach()
target_include_directories(warpfuse_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# A test's label is the start of its instance name; other tests run on the CPU.
function(add_labelled_tests label filter)
  gtest_discover_tests(warpfuse_tests
    TEST_FILTER ${filter} NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60
    PROPERTIES LABELS ${label} TIMEOUT 600
               ENVIRONMENT WARPFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache)
endfunction()
add_labelled_tests(gpu gpu*)
add_labelled_tests(emulator emulator*:Emulator.*)
add_labelled_tests(cpu -gpu*:emulator*:Emulator.*)
