# The native layer for PyTorch, and the target roikit::torch, which compiles its loader into a C++
# program. roikit's own build needs no PyTorch.

# Cargo's archive holds the core too. Since libroikit comes first, none of that is linked.
add_library(roikit_torch_layer SHARED)
target_link_libraries(roikit_torch_layer PRIVATE roikit)
target_link_options(roikit_torch_layer PRIVATE "$<$<NOT:$<PLATFORM_ID:Darwin>>:LINKER:--no-as-needed>")
set(layer_functions call computed load message register schema)
list(TRANSFORM layer_functions PREPEND roikit_torch_)
roikit_link_archive(roikit_torch_layer "${ROIKIT_TORCH_STATIC}" ${layer_functions})
# Its exports change between versions, so a loader must not meet another version's.
set_target_properties(roikit_torch_layer PROPERTIES
  OUTPUT_NAME roikit_torch-${PROJECT_VERSION} SUFFIX .so EXPORT_NAME torch_layer
  INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
if(NOT ROIKIT_LIBTORCH)
  # Built only for a parent project that links it.
  set_target_properties(roikit_torch_layer PROPERTIES EXCLUDE_FROM_ALL ON)
  roikit_cargo_target(roikit_torch_cargo "${ROIKIT_TORCH_STATIC}" --package roikit-torch)
  add_dependencies(roikit_torch_cargo roikit_cargo)
  add_dependencies(roikit_torch_layer roikit_torch_cargo)
endif()

set(libtorch_source "${PROJECT_SOURCE_DIR}/bindings/libtorch/roikit_torch.cc")
set(libtorch_folder "${CMAKE_INSTALL_DATADIR}/roikit/libtorch")
add_library(roikit_torch INTERFACE)
add_library(roikit::torch ALIAS roikit_torch)
set_target_properties(roikit_torch PROPERTIES EXPORT_NAME torch)
target_sources(roikit_torch INTERFACE
  "$<BUILD_INTERFACE:${libtorch_source}>" "$<INSTALL_INTERFACE:${libtorch_folder}/roikit_torch.cc>")
target_link_libraries(roikit_torch INTERFACE roikit_torch_layer roikit ${CMAKE_DL_LIBS})
# For PyTorch's headers.
target_compile_features(roikit_torch INTERFACE cxx_std_20)
