find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS src/*.cpp)
if(NOT binding_sources)
  return()
endif()
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${binding_sources})
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_core PRIVATE warpfuse warpfuse_internals)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY warpfuse INSTALL_RPATH $ORIGIN)

# Links to the package's sources make it importable with PYTHONPATH=build/python.
file(GLOB_RECURSE package_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  warpfuse/*.py warpfuse/*.pyi warpfuse/*.typed)
foreach(name IN LISTS package_files)
  set(link ${CMAKE_CURRENT_BINARY_DIR}/${name})
  cmake_path(GET link PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  file(RELATIVE_PATH source ${folder} ${CMAKE_CURRENT_SOURCE_DIR}/${name})
  file(CREATE_LINK ${source} ${link} SYMBOLIC)
endforeach()

# And these files let PyTorch find the back end there, by the entry point in pyproject.toml.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../pyproject.toml)
file(READ ../pyproject.toml settings)
string(REGEX MATCH "torch_dynamo_backends]\n[^\n]+" entry_point "${settings}")
string(REPLACE "\"" "" entry_point "${entry_point}")
set(dist_info ${CMAKE_CURRENT_BINARY_DIR}/warpfuse.dist-info)
file(WRITE ${dist_info}/entry_points.txt "[${entry_point}\n")
file(WRITE ${dist_info}/METADATA
  "Metadata-Version: 2.1\nName: warpfuse\nVersion: ${PROJECT_VERSION}\n")

# What goes into a wheel, and not into the C++ package.
set(in_wheel DESTINATION warpfuse COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS _core warpfuse LIBRARY ${in_wheel})
install(FILES ${bundled_libraries} ${in_wheel})
