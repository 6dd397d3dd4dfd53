# What to build. A project that includes this one gets the two libraries, and asks for the rest.

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" ROIKIT_TOP_LEVEL)

option(ROIKIT_MXNET "Build the MXNet extension libraries" ${ROIKIT_TOP_LEVEL})
option(ROIKIT_ONNXRUNTIME "Build the ONNX Runtime custom-op library" ${ROIKIT_TOP_LEVEL})
option(ROIKIT_CAFFE2 "Install the source of the Caffe2 engine" ${ROIKIT_TOP_LEVEL})
option(ROIKIT_LIBTORCH "Install the target roikit::torch, its library and its source" ${ROIKIT_TOP_LEVEL})
option(ROIKIT_INSTALL "Add roikit's install rules" ${ROIKIT_TOP_LEVEL})
option(ROIKIT_TESTS "Build the C tests and examples, and treat warnings as errors" OFF)

# Under CMake 3.18's policies, a cache entry would discard a variable that the parent has set.
function(roikit_setting name default type help)
  if(NOT DEFINED ${name} OR DEFINED CACHE{${name}})
    set(${name} "${default}" CACHE ${type} "${help}")
  endif()
endfunction()

roikit_setting(ROIKIT_CUDA AUTO STRING
  "ON requires the CUDA kernels, OFF leaves them out, AUTO builds them if nvcc is found")
roikit_setting(ROIKIT_RUST_TARGET "$ENV{CARGO_BUILD_TARGET}" STRING
  "Rust's name for the target platform. If empty, it follows from CMake's")
roikit_setting(ROIKIT_NOTICES "" STRING "Files of third-party notices to install beside the licences")

if(DEFINED ENV{CARGO_TARGET_DIR})
  get_filename_component(default_target_dir "$ENV{CARGO_TARGET_DIR}" ABSOLUTE)
elseif(ROIKIT_TOP_LEVEL)
  # Cargo's usual folder, so that `cargo build --release`, CMake and pip share one build.
  set(default_target_dir "${PROJECT_SOURCE_DIR}/target")
else()
  set(default_target_dir "${PROJECT_BINARY_DIR}/target")
endif()
roikit_setting(ROIKIT_CARGO_TARGET_DIR "${default_target_dir}" PATH "Where Cargo builds")
