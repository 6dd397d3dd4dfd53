# Someone else's project, in C alone, which has roikit as a subproject.
cmake_minimum_required(VERSION 3.18...3.31)
project(parent LANGUAGES C)

# Plain variables, as a parent sets them, from a list such as "ROIKIT_MXNET;ROIKIT_INSTALL".
foreach(name IN LISTS TURN_ON)
  set(${name} ON)
endforeach()
foreach(name IN LISTS TURN_OFF)
  set(${name} OFF)
endforeach()
add_subdirectory(../../.. roikit)

add_executable(app ../../../examples/roi_align.c)
target_link_libraries(app PRIVATE roikit::static)
install(TARGETS app)

# The archive reaches the plugin through another static library.
add_library(middle STATIC ../../../examples/roi_align.c)
target_link_libraries(middle PRIVATE roikit::static)
add_library(plugin SHARED ../consumer/plugin.c)
target_include_directories(plugin PRIVATE ../../../include)
target_link_libraries(plugin PRIVATE middle)

add_executable(shared_app EXCLUDE_FROM_ALL ../../../examples/roi_align.c)
target_link_libraries(shared_app PRIVATE roikit::roikit)
