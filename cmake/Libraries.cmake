# The targets roikit::static and roikit::roikit (shared).

set(header_folders "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/bindings/cpp")

# What follows libroikit.a on a link line. A shared object that holds the archive would export the
# thousands of symbols of roikit and of Rust's standard library, and must outlive its threads.
set(ROIKIT_STATIC_FLAGS ${ROIKIT_SYSTEM_LIBRARIES})
if(NOT APPLE)
  list(APPEND ROIKIT_STATIC_FLAGS -Wl,--exclude-libs,libroikit.a -Wl,-z,nodelete)
endif()

add_library(roikit::static STATIC IMPORTED GLOBAL)
add_dependencies(roikit::static roikit_cargo)
set_target_properties(roikit::static PROPERTIES IMPORTED_LOCATION "${ROIKIT_STATIC}")
target_include_directories(roikit::static INTERFACE ${header_folders})
target_link_libraries(roikit::static INTERFACE ${ROIKIT_STATIC_FLAGS})

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${ROIKIT_HEADER}")
file(STRINGS "${ROIKIT_HEADER}" declarations REGEX "^[a-z].*[ *]roikit_[a-z0-9_]+\\(")
string(REGEX MATCHALL "roikit_[a-z0-9_]+\\(" functions "${declarations}")
list(TRANSFORM functions REPLACE "\\(" "")

# The shared library is linked here, since Cargo gives its own no SONAME and no version.
add_library(roikit SHARED)
add_library(roikit::roikit ALIAS roikit)
roikit_link_archive(roikit "${ROIKIT_STATIC}" ${functions})
target_include_directories(roikit INTERFACE "$<BUILD_INTERFACE:${header_folders}>")
if(NOT ROIKIT_TOP_LEVEL AND NOT ROIKIT_INSTALL)
  set_target_properties(roikit PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

# The ABI only grows (tests/packages/abi.txt), so its number does not follow the version. A wheel
# can hold no links, so there the file has the library's own name.
if(NOT SKBUILD)
  set_target_properties(roikit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
elseif(NOT APPLE)
  set_target_properties(roikit PROPERTIES SOVERSION 0)
endif()
