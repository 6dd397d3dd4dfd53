set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_options(-g -pedantic ${sanitizers})
add_link_options(${sanitizers})

# Each C program runs against both libraries.
foreach(source test_roi_align.c test_pyramid.c test_deformable.c ../../examples/roi_align.c)
  get_filename_component(program ${source} NAME_WE)
  foreach(library roikit static)
    add_executable(${program}_${library} ${source})
    target_link_libraries(${program}_${library} PRIVATE roikit::${library} m)
    add_test(NAME ${program}_${library} COMMAND ${program}_${library})
  endforeach()
endforeach()
set_tests_properties(roi_align_roikit roi_align_static PROPERTIES
  PASS_REGULAR_EXPRESSION "^11 12 21 22\n$")

add_executable(test_cpp test_cpp.cc)
target_link_libraries(test_cpp PRIVATE roikit::roikit)
set_target_properties(test_cpp PROPERTIES CXX_STANDARD 14 CXX_EXTENSIONS OFF)
add_test(NAME test_cpp COMMAND test_cpp)

set(mxnet "${PROJECT_SOURCE_DIR}/bindings/mxnet")
add_executable(test_mxnet_attributes test_mxnet_attributes.cc "${mxnet}/attributes.cc")
target_include_directories(test_mxnet_attributes PRIVATE "${mxnet}")
target_compile_features(test_mxnet_attributes PRIVATE cxx_std_17)
add_test(NAME test_mxnet_attributes COMMAND test_mxnet_attributes)
