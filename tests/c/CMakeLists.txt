set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_options(-g -pedantic ${sanitizers})
add_link_options(${sanitizers})

# Each C program runs against both libraries.
foreach(source test_roi_align.c test_pyramid.c test_deformable.c test_paste.c test_nms.c
    ../../examples/roi_align.c)
  get_filename_component(program ${source} NAME_WE)
  foreach(library roikit static)
    add_executable(${program}_${library} ${source})
    target_link_libraries(${program}_${library} PRIVATE roikit::${library} m)
    add_test(NAME ${program}_${library} COMMAND ${program}_${library})
  endforeach()
endforeach()
set_tests_properties(roi_align_roikit roi_align_static PROPERTIES
  PASS_REGULAR_EXPRESSION "^11 12 21 22\n$")

find_package(OpenMP REQUIRED COMPONENTS C)
add_executable(host_threads ../../examples/host_threads.c)
target_link_libraries(host_threads PRIVATE roikit::roikit OpenMP::OpenMP_C)
add_test(NAME host_threads COMMAND host_threads)
set_tests_properties(host_threads PROPERTIES PASS_REGULAR_EXPRESSION "^2, on the host's threads\n$")

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_executable(test_unload test_unload.c)
  target_include_directories(test_unload PRIVATE "${PROJECT_SOURCE_DIR}/include")
  target_link_libraries(test_unload PRIVATE dl pthread)
  add_test(NAME test_unload COMMAND test_unload $<TARGET_FILE:roikit>)
endif()

add_executable(test_cpp test_cpp.cc)
target_link_libraries(test_cpp PRIVATE roikit::roikit)
set_target_properties(test_cpp PROPERTIES CXX_STANDARD 14 CXX_EXTENSIONS OFF)
add_test(NAME test_cpp COMMAND test_cpp)

set(mxnet "${PROJECT_SOURCE_DIR}/bindings/mxnet")
add_executable(test_mxnet_attributes test_mxnet_attributes.cc "${mxnet}/attributes.cc")
target_include_directories(test_mxnet_attributes PRIVATE "${mxnet}")
target_compile_features(test_mxnet_attributes PRIVATE cxx_std_17)
add_test(NAME test_mxnet_attributes COMMAND test_mxnet_attributes)
