# The libraries and package files for C and C++ users. None holds the prefix, so the tree can be moved.

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/roikit")
set(pkgconfig_dir "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

install(FILES "${ROIKIT_STATIC}" TYPE LIB)
install(TARGETS roikit EXPORT roikit-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
if(ROIKIT_LIBTORCH)
  install(TARGETS roikit_torch roikit_torch_layer EXPORT roikit-targets)
endif()
install(EXPORT roikit-targets NAMESPACE roikit:: DESTINATION "${package_dir}")
configure_package_config_file(cmake/roikit-config.cmake.in roikit-config.cmake
  INSTALL_DESTINATION "${package_dir}" PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(roikit-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES
  "${PROJECT_BINARY_DIR}/roikit-config.cmake" "${PROJECT_BINARY_DIR}/roikit-config-version.cmake"
  DESTINATION "${package_dir}")

file(RELATIVE_PATH pc_includedir
  "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
list(JOIN ROIKIT_STATIC_FLAGS " " pc_static_flags)
configure_file(cmake/roikit.pc.in roikit.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/roikit.pc" DESTINATION "${pkgconfig_dir}")
