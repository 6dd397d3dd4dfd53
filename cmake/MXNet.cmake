# The extension libraries for MXNet. The second replaces MXNet's own operators, for inference.
#
# They link the shared library beside them, so that a process has one thread pool and one setting.

foreach(target roikit_mxnet roikit_mxnet_inference)
  add_library(${target} MODULE
    bindings/mxnet/attributes.cc bindings/mxnet/operators.cc bindings/mxnet/protocol.cc)
  target_link_libraries(${target} PRIVATE roikit::roikit)
  target_compile_features(${target} PRIVATE cxx_std_17)
  set_target_properties(${target} PROPERTIES
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
endforeach()
target_compile_definitions(roikit_mxnet_inference PRIVATE ROIKIT_REPLACE_BUILT_INS)
