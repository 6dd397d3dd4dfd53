# The tree for C and C++ users. No file in it holds the prefix, so it can be moved.

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/roikit")
set(pkgconfig_dir "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

install(FILES "${ROIKIT_STATIC}" TYPE LIB)
install(EXPORT roikit-targets NAMESPACE roikit:: DESTINATION "${package_dir}")
configure_package_config_file(cmake/roikit-config.cmake.in roikit-config.cmake
  INSTALL_DESTINATION "${package_dir}" PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(roikit-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES
  "${PROJECT_BINARY_DIR}/roikit-config.cmake" "${PROJECT_BINARY_DIR}/roikit-config-version.cmake"
  DESTINATION "${package_dir}")

file(RELATIVE_PATH pc_includedir
  "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
list(JOIN ROIKIT_SYSTEM_LIBRARIES " -l" pc_system_libraries)
configure_file(cmake/roikit.pc.in roikit.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/roikit.pc" DESTINATION "${pkgconfig_dir}")
