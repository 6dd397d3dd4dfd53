cmake_minimum_required(VERSION 3.18...3.31)

file(STRINGS Cargo.toml version_line REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(roikit VERSION ${version} LANGUAGES C CXX)

option(ROIKIT_TESTS "Build the C tests and examples, and treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options(-Wall -Wextra $<$<BOOL:${ROIKIT_TESTS}>:-Werror>)

include(cmake/Cargo.cmake)

# It links the shared library beside it, so that a process has one thread pool and one setting.
add_library(roikit_mxnet MODULE
  bindings/mxnet/attributes.cc bindings/mxnet/operators.cc bindings/mxnet/protocol.cc)
target_link_libraries(roikit_mxnet PRIVATE roikit::roikit)
target_compile_features(roikit_mxnet PRIVATE cxx_std_17)
set_target_properties(roikit_mxnet PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")

install(FILES include/roikit.h DESTINATION include)
install(PROGRAMS "${ROIKIT_SHARED}" DESTINATION lib)
install(TARGETS roikit_mxnet LIBRARY DESTINATION lib)

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(generator "${PROJECT_SOURCE_DIR}/bindings/python/generate_ffi.py")
  set(header "${PROJECT_SOURCE_DIR}/include/roikit.h")
  add_custom_command(OUTPUT _ffi.py
    COMMAND Python::Interpreter "${generator}" "${header}" _ffi.py
    DEPENDS "${generator}" "${header}" VERBATIM)
  add_custom_target(roikit_ffi ALL DEPENDS _ffi.py)
  install(FILES "${PROJECT_BINARY_DIR}/_ffi.py" DESTINATION .)
endif()

if(ROIKIT_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
