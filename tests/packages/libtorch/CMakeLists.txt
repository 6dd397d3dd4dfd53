# Someone else's project, which serves models with libtorch. test_libtorch.py builds it.
cmake_minimum_required(VERSION 3.18...3.31)
project(server LANGUAGES CXX)

find_package(roikit 0.1 REQUIRED)

# In place of find_package(Torch), which in a wheel with CUDA wants the CUDA toolkit.
add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE "${TORCH_FOLDER}/include")
target_link_libraries(torch INTERFACE
  "${TORCH_FOLDER}/lib/libtorch_cpu.so" "${TORCH_FOLDER}/lib/libc10.so")

add_executable(run_package run_package.cc)
target_compile_features(run_package PRIVATE cxx_std_20) # For PyTorch's own headers.
target_link_libraries(run_package PRIVATE roikit::torch torch)

# The same kernels, for a process that has torchvision too.
add_library(kernels MODULE)
target_link_libraries(kernels PRIVATE roikit::torch torch)
