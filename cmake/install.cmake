# The package for find_package(warpfuse). It can be moved, and asks its users for no other package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/warpfuse)
install(TARGETS warpfuse EXPORT warpfuse INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/warpfuse TYPE INCLUDE)
install(FILES THIRD_PARTY_NOTICES.txt DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/warpfuse)
install(EXPORT warpfuse NAMESPACE warpfuse:: FILE warpfuseConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(warpfuseConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/warpfuseConfigVersion.cmake DESTINATION ${package_folder})
# In a folder of its own, so that it never replaces the prefix's own fmt.
install(FILES ${bundled_libraries} DESTINATION ${CMAKE_INSTALL_LIBDIR}/warpfuse)
