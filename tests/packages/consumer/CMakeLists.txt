# Someone else's project. test_c.py copies it, with the examples, out of the repository.
cmake_minimum_required(VERSION 3.18...3.31)
project(consumer LANGUAGES C CXX)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 14)

find_package(roikit 0.1 REQUIRED)
find_package(roikit REQUIRED) # As a second dependency of the project would.

foreach(library roikit static)
  foreach(language c cc)
    add_executable(${language}_${library} roi_align.${language})
    target_link_libraries(${language}_${library} PRIVATE roikit::${library})
  endforeach()
endforeach()

add_library(plugin SHARED plugin.c)
target_link_libraries(plugin PRIVATE roikit::static)
