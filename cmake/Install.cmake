# What both the Python package and the tree for C and C++ users hold.

install(FILES "${ROIKIT_HEADER}" bindings/cpp/roikit.hpp TYPE INCLUDE)
if(ROIKIT_MXNET)
  install(TARGETS roikit_mxnet roikit_mxnet_inference LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
endif()
if(ROIKIT_ONNXRUNTIME)
  install(TARGETS roikit_onnxruntime LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
endif()
if(ROIKIT_CAFFE2)
  # Caffe2 has no stable ABI, so its engine is compiled where it is used.
  install(FILES bindings/caffe2/engine.cc DESTINATION "${CMAKE_INSTALL_DATADIR}/roikit/caffe2")
endif()
if(ROIKIT_LIBTORCH)
  install(FILES "${libtorch_source}" DESTINATION "${libtorch_folder}")
endif()
install(FILES LICENSE-APACHE LICENSE-MIT ${ROIKIT_NOTICES}
  DESTINATION "${CMAKE_INSTALL_DATADIR}/licenses/roikit")
