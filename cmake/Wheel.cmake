# What the Python package holds beside the headers and the plugins.

install(TARGETS roikit LIBRARY NAMELINK_SKIP)

find_package(Python REQUIRED COMPONENTS Interpreter)
set(generator "${PROJECT_SOURCE_DIR}/bindings/python/generate_ffi.py")
add_custom_command(OUTPUT _ffi.py
  COMMAND Python::Interpreter "${generator}" "${ROIKIT_HEADER}" _ffi.py
  DEPENDS "${generator}" "${ROIKIT_HEADER}" VERBATIM)
add_custom_target(roikit_ffi ALL DEPENDS _ffi.py)
install(FILES "${PROJECT_BINARY_DIR}/_ffi.py" DESTINATION .)

# roikit.torch loads both. The second takes Python's functions from the interpreter.
enable_language(CXX)
add_library(roikit_python_host MODULE bindings/torch/python_host.cc)
target_compile_features(roikit_python_host PRIVATE cxx_std_17)
# It throws into PyTorch, so it shares the process's C++ runtime, even under -static-libstdc++.
target_link_libraries(roikit_python_host PRIVATE "$<$<PLATFORM_ID:Linux>:-lstdc++>")
target_link_options(roikit_python_host PRIVATE
  "$<$<PLATFORM_ID:Darwin>:LINKER:-undefined,dynamic_lookup>")
install(TARGETS roikit_torch_layer roikit_python_host LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
