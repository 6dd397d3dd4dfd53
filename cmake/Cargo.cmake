# The target roikit_cargo, which runs Cargo to make the archives ROIKIT_STATIC,
# ROIKIT_ONNXRUNTIME_STATIC and ROIKIT_TORCH_STATIC, the last two if they are asked for.

find_program(CARGO cargo PATHS "$ENV{HOME}/.cargo/bin" NO_CMAKE_FIND_ROOT_PATH REQUIRED)
set(cargo_arguments --locked --release --lib --target-dir "${ROIKIT_CARGO_TARGET_DIR}")
# ROIKIT_RUST_TARGET alone says where the archives will be.
set(cargo_environment --unset=CARGO_BUILD_TARGET)

set(rust_target "${ROIKIT_RUST_TARGET}")
if(CMAKE_CROSSCOMPILING AND NOT rust_target)
  set(platform "${CMAKE_SYSTEM_NAME} ${CMAKE_SYSTEM_PROCESSOR}")
  if(platform MATCHES "^Linux (aarch64|arm64)$")
    set(rust_target aarch64-unknown-linux-gnu)
  elseif(platform MATCHES "^Linux (x86_64|amd64|AMD64)$")
    set(rust_target x86_64-unknown-linux-gnu)
  else()
    message(FATAL_ERROR "ROIKIT_RUST_TARGET: there is no default for \"${platform}\". "
      "Set it to a name from `rustc --print target-list`.")
  endif()
endif()

set(archive_folder "${ROIKIT_CARGO_TARGET_DIR}/release")
if(rust_target)
  set(archive_folder "${ROIKIT_CARGO_TARGET_DIR}/${rust_target}/release")
  # Cargo links a shared library of its own as well, for which it needs the target's linker.
  list(APPEND cargo_arguments --target "${rust_target}"
    --config "target.${rust_target}.linker='${CMAKE_C_COMPILER}'")
  set(linker_flags)
  if(CMAKE_SYSROOT)
    string(APPEND linker_flags "'-Clink-arg=--sysroot=${CMAKE_SYSROOT}',")
  endif()
  if(CMAKE_C_COMPILER_TARGET AND CMAKE_C_COMPILER_ID MATCHES Clang)
    string(APPEND linker_flags "'-Clink-arg=--target=${CMAKE_C_COMPILER_TARGET}',")
  endif()
  if(linker_flags)
    list(APPEND cargo_arguments --config "target.${rust_target}.rustflags=[${linker_flags}]")
  endif()
endif()

string(TOUPPER "${ROIKIT_CUDA}" cuda)
if(cuda MATCHES "^(ON|1|TRUE|YES)$")
  list(APPEND cargo_environment ROIKIT_CUDA=1)
elseif(cuda MATCHES "^(OFF|0|FALSE|NO)$")
  list(APPEND cargo_environment ROIKIT_CUDA=0)
elseif(NOT cuda STREQUAL "AUTO")
  message(FATAL_ERROR "ROIKIT_CUDA: is \"${ROIKIT_CUDA}\", expected ON, OFF or AUTO")
endif()

# The kernels hold no host code, and nvcc would want another platform's headers for a cross compiler.
if(CMAKE_CROSSCOMPILING AND NOT DEFINED ENV{NVCC_CCBIN})
  list(APPEND cargo_environment NVCC_CCBIN=g++)
endif()

# pip has installed NVIDIA's nvcc wheels for this build. build.rs prefers a toolkit to them.
if(SKBUILD AND NOT DEFINED ENV{ROIKIT_FALLBACK_NVCC})
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "from importlib.metadata import files; print(*(f.locate() for f in files('nvidia-cuda-nvcc') if f.name == 'nvcc'))"
    OUTPUT_VARIABLE wheel_nvcc OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  list(APPEND cargo_environment "ROIKIT_FALLBACK_NVCC=${wheel_nvcc}")
endif()

set(ROIKIT_STATIC "${archive_folder}/libroikit.a")
set(ROIKIT_ONNXRUNTIME_STATIC "${archive_folder}/libroikit_onnxruntime.a")
set(ROIKIT_TORCH_STATIC "${archive_folder}/libroikit_torch.a")
set(archives "${ROIKIT_STATIC}")
list(APPEND cargo_arguments --package roikit)
if(ROIKIT_ONNXRUNTIME)
  list(APPEND archives "${ROIKIT_ONNXRUNTIME_STATIC}")
  list(APPEND cargo_arguments --package roikit-onnxruntime)
endif()

# It runs whenever something needs it: Cargo knows best what is out of date.
function(roikit_cargo_target target archives)
  add_custom_target(${target}
    COMMAND "${CMAKE_COMMAND}" -E env ${cargo_environment} "${CARGO}" build ${cargo_arguments} ${ARGN}
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    BYPRODUCTS ${archives}
    USES_TERMINAL VERBATIM)
endfunction()

if(ROIKIT_LIBTORCH)
  roikit_cargo_target(roikit_cargo "${archives};${ROIKIT_TORCH_STATIC}" --package roikit-torch)
else()
  roikit_cargo_target(roikit_cargo "${archives}")
endif()

# What Rust's standard library needs.
set(ROIKIT_SYSTEM_LIBRARIES -lpthread -ldl -lm)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  list(APPEND ROIKIT_SYSTEM_LIBRARIES -lrt -lutil)
endif()

# Links one of Cargo's archives into the shared object `target`, which exports the functions that
# follow and nothing else. Asking the linker for each of them draws in all that is needed.
function(roikit_link_archive target archive)
  set(functions ${ARGN})
  file(CONFIGURE OUTPUT empty.c CONTENT "typedef int roikit_empty;\n")
  target_sources(${target} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/empty.c")
  add_dependencies(${target} roikit_cargo)
  target_link_libraries(${target} PRIVATE "${archive}" ${ROIKIT_SYSTEM_LIBRARIES})
  if(APPLE)
    list(TRANSFORM functions REPLACE "^.+$" "LINKER:-u,_\\0,-exported_symbol,_\\0")
    target_link_options(${target} PRIVATE ${functions} "LINKER:-dead_strip")
  else()
    # A CMake list is joined by semicolons, as the names in a version script are.
    file(CONFIGURE OUTPUT ${target}.map CONTENT "{ global: @functions@; local: *; };\n" @ONLY)
    list(TRANSFORM functions PREPEND "LINKER:--undefined=")
    target_link_options(${target} PRIVATE ${functions}
      "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/${target}.map"
      "LINKER:--gc-sections,--no-undefined,-z,relro,-z,now"
      # The pool's threads outlive dlclose, and a session of ONNX Runtime may outlive the options
      # that it unloads its plugins with.
      "LINKER:-z,nodelete"
      "$<$<CONFIG:Release>:LINKER:--strip-debug>")
  endif()
endfunction()
