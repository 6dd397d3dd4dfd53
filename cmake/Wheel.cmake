# What the Python package holds beside the headers and the plugins.

install(TARGETS roikit LIBRARY NAMELINK_SKIP)

find_package(Python REQUIRED COMPONENTS Interpreter)
set(generator "${PROJECT_SOURCE_DIR}/bindings/python/generate_ffi.py")
add_custom_command(OUTPUT _ffi.py
  COMMAND Python::Interpreter "${generator}" "${ROIKIT_HEADER}" _ffi.py
  DEPENDS "${generator}" "${ROIKIT_HEADER}" VERBATIM)
add_custom_target(roikit_ffi ALL DEPENDS _ffi.py)
install(FILES "${PROJECT_BINARY_DIR}/_ffi.py" DESTINATION .)

# libroikit.so, in place of the link that a wheel cannot hold. forwarder.c explains it.
if(NOT APPLE)
  set(forwarder_generator "${PROJECT_SOURCE_DIR}/bindings/python/generate_forwarder.py")
  add_custom_command(OUTPUT forwarded.inc
    COMMAND Python::Interpreter -B "${forwarder_generator}" "${ROIKIT_HEADER}" forwarded.inc
    DEPENDS "${forwarder_generator}" "${generator}" "${ROIKIT_HEADER}" VERBATIM)
  add_library(roikit_forwarder SHARED bindings/python/forwarder.c forwarded.inc)
  target_include_directories(roikit_forwarder
    PUBLIC ${header_folders} PRIVATE "${PROJECT_BINARY_DIR}")
  target_compile_definitions(roikit_forwarder PRIVATE "WHEEL_VERSION=\"${PROJECT_VERSION}\"")
  target_compile_features(roikit_forwarder PRIVATE c_std_11)
  target_link_libraries(roikit_forwarder PRIVATE roikit ${CMAKE_DL_LIBS})
  target_link_options(roikit_forwarder PRIVATE
    "LINKER:--no-as-needed" # It takes no symbol from libroikit.so.0 at link time.
    "LINKER:--disable-new-dtags" # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH.
    "LINKER:-z,nodelete") # As the library is.
  set_target_properties(roikit_forwarder PROPERTIES
    OUTPUT_NAME roikit LIBRARY_OUTPUT_DIRECTORY forwarder INSTALL_RPATH "$ORIGIN")
  install(TARGETS roikit_forwarder)
endif()
