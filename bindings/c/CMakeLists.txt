# Builds the C library with cargo, and installs it with its header, pkg-config file and CMake package.
cmake_minimum_required(VERSION 3.20)
get_filename_component(root "${CMAKE_CURRENT_SOURCE_DIR}/../.." ABSOLUTE)
file(STRINGS "${root}/Cargo.toml" version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9.]+" version "${version}")
project(tilefold VERSION ${version} DESCRIPTION "Exact flash attention on every GPU" LANGUAGES C)
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "This installs on Linux. Elsewhere, link what `cargo build --release -p tilefold-c` makes.")
endif()
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

find_program(CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" REQUIRED)
set(TILEFOLD_CARGO_SELECTION --package tilefold-c CACHE STRING "What cargo builds")
set(TILEFOLD_CARGO_TARGET_DIR "${root}/target" CACHE PATH "Where cargo builds")
if(CMAKE_BUILD_TYPE STREQUAL "Debug")
  set(built "${TILEFOLD_CARGO_TARGET_DIR}/debug")
else()
  set(built "${TILEFOLD_CARGO_TARGET_DIR}/release")
  set(profile --release)
endif()
add_custom_target(libraries ALL USES_TERMINAL WORKING_DIRECTORY "${root}"
  COMMAND "${CARGO}" build --locked ${profile} ${TILEFOLD_CARGO_SELECTION} --target-dir "${TILEFOLD_CARGO_TARGET_DIR}")

# build.rs gives the library this name.
set(soname libtilefold.so.${PROJECT_VERSION_MAJOR})
# What Rust's standard library needs. GPU drivers and NVRTC are loaded at run time.
set(system_libraries -lpthread -ldl -lm)
list(JOIN system_libraries " " system_flags)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tilefold")
# Relative, so that the installed tree can be moved.
file(RELATIVE_PATH include_from_lib "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/tilefold.pc.in tilefold.pc @ONLY)
configure_package_config_file(cmake/tilefoldConfig.cmake.in tilefoldConfig.cmake INSTALL_DESTINATION "${package_dir}"
  PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(tilefoldConfigVersion.cmake COMPATIBILITY SameMajorVersion)
file(CREATE_LINK ${soname} "${PROJECT_BINARY_DIR}/libtilefold.so" SYMBOLIC)

install(FILES include/tilefold.h TYPE INCLUDE)
install(PROGRAMS "${built}/libtilefold_c.so" TYPE LIB RENAME ${soname})
install(FILES "${PROJECT_BINARY_DIR}/libtilefold.so" TYPE LIB)
install(FILES "${built}/libtilefold_c.a" TYPE LIB RENAME libtilefold.a)
install(FILES "${PROJECT_BINARY_DIR}/tilefold.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
install(FILES "${PROJECT_BINARY_DIR}/tilefoldConfig.cmake" "${PROJECT_BINARY_DIR}/tilefoldConfigVersion.cmake"
  DESTINATION "${package_dir}")
