# Builds the Rust library with Cargo, and defines roikit::roikit (shared) and roikit::static.

find_program(CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" REQUIRED)

# Cargo's usual folder, so that `cargo build --release`, CMake and pip share one build.
set(default_target_dir "${PROJECT_SOURCE_DIR}/target")
if(DEFINED ENV{CARGO_TARGET_DIR})
  get_filename_component(default_target_dir "$ENV{CARGO_TARGET_DIR}" ABSOLUTE)
endif()
set(ROIKIT_CARGO_TARGET_DIR "${default_target_dir}" CACHE PATH "Where Cargo builds")

set(ROIKIT_SHARED "${ROIKIT_CARGO_TARGET_DIR}/release/libroikit${CMAKE_SHARED_LIBRARY_SUFFIX}")
set(ROIKIT_STATIC "${ROIKIT_CARGO_TARGET_DIR}/release/libroikit${CMAKE_STATIC_LIBRARY_SUFFIX}")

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
  BYPRODUCTS "${ROIKIT_SHARED}" "${ROIKIT_STATIC}"
  USES_TERMINAL VERBATIM)

find_package(Threads REQUIRED)

add_library(roikit::roikit SHARED IMPORTED GLOBAL)
set_target_properties(roikit::roikit PROPERTIES
  IMPORTED_LOCATION "${ROIKIT_SHARED}"
  IMPORTED_NO_SONAME TRUE) # Link by name, or the build folder's path is recorded in the result.

add_library(roikit::static STATIC IMPORTED GLOBAL)
set_target_properties(roikit::static PROPERTIES IMPORTED_LOCATION "${ROIKIT_STATIC}")
target_link_libraries(roikit::static INTERFACE Threads::Threads ${CMAKE_DL_LIBS} m)

foreach(library roikit::roikit roikit::static)
  target_include_directories(${library} INTERFACE "${PROJECT_SOURCE_DIR}/include")
  add_dependencies(${library} roikit_cargo)
endforeach()
