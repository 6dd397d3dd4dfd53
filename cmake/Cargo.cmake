# Builds the Rust library with Cargo, and defines roikit::static and roikit::roikit (shared).

find_program(CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" REQUIRED)

# Cargo's usual folder, so that `cargo build --release`, CMake and pip share one build.
set(default_target_dir "${PROJECT_SOURCE_DIR}/target")
if(DEFINED ENV{CARGO_TARGET_DIR})
  get_filename_component(default_target_dir "$ENV{CARGO_TARGET_DIR}" ABSOLUTE)
endif()
set(ROIKIT_CARGO_TARGET_DIR "${default_target_dir}" CACHE PATH "Where Cargo builds")
set(ROIKIT_STATIC "${ROIKIT_CARGO_TARGET_DIR}/release/libroikit.a")

# pip has installed NVIDIA's nvcc wheels for this build. build.rs prefers a toolkit to them.
set(cargo_environment)
if(SKBUILD AND NOT DEFINED ENV{ROIKIT_FALLBACK_NVCC})
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "from importlib.metadata import files; print(*(f.locate() for f in files('nvidia-cuda-nvcc') if f.name == 'nvcc'))"
    OUTPUT_VARIABLE wheel_nvcc OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(cargo_environment "ROIKIT_FALLBACK_NVCC=${wheel_nvcc}")
endif()

# Always run: Cargo knows best what is out of date.
add_custom_target(roikit_cargo ALL
  COMMAND "${CMAKE_COMMAND}" -E env ${cargo_environment}
    "${CARGO}" build --release --lib --target-dir "${ROIKIT_CARGO_TARGET_DIR}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  BYPRODUCTS "${ROIKIT_STATIC}"
  USES_TERMINAL VERBATIM)

# What Rust's standard library needs.
set(ROIKIT_SYSTEM_LIBRARIES pthread ${CMAKE_DL_LIBS} m)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  list(APPEND ROIKIT_SYSTEM_LIBRARIES rt util)
endif()
set(header_folders "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/bindings/cpp")

add_library(roikit::static STATIC IMPORTED GLOBAL)
add_dependencies(roikit::static roikit_cargo)
set_target_properties(roikit::static PROPERTIES IMPORTED_LOCATION "${ROIKIT_STATIC}")
target_include_directories(roikit::static INTERFACE ${header_folders})
target_link_libraries(roikit::static INTERFACE ${ROIKIT_SYSTEM_LIBRARIES})

# The shared library is linked here from the archive, since Cargo gives its own no SONAME and no
# version. Asking the linker for each function of the header draws in all that is needed.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${ROIKIT_HEADER}")
file(STRINGS "${ROIKIT_HEADER}" declarations REGEX "^[a-z].*[ *]roikit_[a-z0-9_]+\\(")
string(REGEX MATCHALL "roikit_[a-z0-9_]+\\(" functions "${declarations}")
list(TRANSFORM functions REPLACE "\\(" "")

file(CONFIGURE OUTPUT empty.c CONTENT "typedef int roikit_empty;\n")
add_library(roikit SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.c")
add_library(roikit::roikit ALIAS roikit)
target_include_directories(roikit INTERFACE "$<BUILD_INTERFACE:${header_folders}>")
target_link_libraries(roikit PRIVATE roikit::static)
if(APPLE)
  list(TRANSFORM functions PREPEND "LINKER:-u,_")
  target_link_options(roikit PRIVATE ${functions} "LINKER:-exported_symbol,_roikit_*,-dead_strip")
else()
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: roikit_*; local: *; };\n")
  list(TRANSFORM functions PREPEND "LINKER:--undefined=")
  target_link_options(roikit PRIVATE ${functions}
    "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map"
    "LINKER:--gc-sections,--no-undefined,-z,relro,-z,now"
    "LINKER:-z,nodelete" # The pool's threads outlive dlclose, so their code must too.
    "$<$<CONFIG:Release>:LINKER:--strip-debug>")
endif()

# A wheel can hold no links, so there the one file is named libroikit.so, and so is its SONAME.
# The ABI only grows (tests/packages/abi.txt), so its number does not follow the version.
if(NOT SKBUILD)
  set_target_properties(roikit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()
