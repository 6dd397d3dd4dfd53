# The target roikit::torch. Its source is compiled into the program that links it, so roikit's own
# build needs no PyTorch.

set(libtorch_source "${PROJECT_SOURCE_DIR}/bindings/libtorch/roikit_torch.cc")
set(libtorch_folder "${CMAKE_INSTALL_DATADIR}/roikit/libtorch")
add_library(roikit_torch INTERFACE)
add_library(roikit::torch ALIAS roikit_torch)
set_target_properties(roikit_torch PROPERTIES EXPORT_NAME torch)
target_sources(roikit_torch INTERFACE
  "$<BUILD_INTERFACE:${libtorch_source}>" "$<INSTALL_INTERFACE:${libtorch_folder}/roikit_torch.cc>")
target_link_libraries(roikit_torch INTERFACE roikit)
target_compile_features(roikit_torch INTERFACE cxx_std_17)
