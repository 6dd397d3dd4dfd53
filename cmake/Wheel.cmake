# What the Python package holds beside the headers and the plugins.

install(TARGETS roikit LIBRARY NAMELINK_SKIP)

find_package(Python REQUIRED COMPONENTS Interpreter)
set(generator "${PROJECT_SOURCE_DIR}/bindings/python/generate_ffi.py")
add_custom_command(OUTPUT _ffi.py
  COMMAND Python::Interpreter "${generator}" "${ROIKIT_HEADER}" _ffi.py
  DEPENDS "${generator}" "${ROIKIT_HEADER}" VERBATIM)
add_custom_target(roikit_ffi ALL DEPENDS _ffi.py)
install(FILES "${PROJECT_BINARY_DIR}/_ffi.py" DESTINATION .)
