cmake_minimum_required(VERSION 3.18...3.31)

file(STRINGS Cargo.toml version_line REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(roikit VERSION ${version} LANGUAGES C CXX)

option(ROIKIT_TESTS "Build the C tests and examples, and treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options(-Wall -Wextra $<$<BOOL:${ROIKIT_TESTS}>:-Werror>)

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()
include(GNUInstallDirs)

set(ROIKIT_HEADER "${PROJECT_SOURCE_DIR}/include/roikit.h")
include(cmake/Cargo.cmake)

# It links the shared library beside it, so that a process has one thread pool and one setting.
add_library(roikit_mxnet MODULE
  bindings/mxnet/attributes.cc bindings/mxnet/deformable.cc
  bindings/mxnet/operators.cc bindings/mxnet/protocol.cc)
target_link_libraries(roikit_mxnet PRIVATE roikit::roikit)
target_compile_features(roikit_mxnet PRIVATE cxx_std_17)
set_target_properties(roikit_mxnet PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")

install(FILES "${ROIKIT_HEADER}" bindings/cpp/roikit.hpp TYPE INCLUDE)
install(TARGETS roikit EXPORT roikit-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(TARGETS roikit_mxnet LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
# Caffe2 has no stable ABI, so its engine is compiled where it is used.
install(FILES bindings/caffe2/engine.cc DESTINATION "${CMAKE_INSTALL_DATADIR}/roikit/caffe2")

if(SKBUILD)
  include(cmake/Wheel.cmake)
else()
  include(cmake/Install.cmake)
endif()

if(ROIKIT_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
