# The custom-op library for ONNX Runtime: one file that needs neither libroikit nor ONNX Runtime.
#
# It is linked here from Cargo's archive, since Cargo would export roikit's C functions too, and so
# keep the backward kernels.

add_library(roikit_onnxruntime MODULE)
roikit_link_archive(roikit_onnxruntime "${ROIKIT_ONNXRUNTIME_STATIC}"
  RegisterCustomOps RoikitFoundFloat16 RoikitWatchFloat16)
