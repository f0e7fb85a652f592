cmake_minimum_required(VERSION 3.25)
project(mlx_moe LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 COMPONENTS Interpreter Development.Module REQUIRED)

# Each package says where its CMake files are, unless a cross-build has said so already.
function(find_python_package name)
  if(NOT DEFINED ${name}_ROOT)
    execute_process(COMMAND "${Python_EXECUTABLE}" -m ${ARGN}
      OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE root COMMAND_ERROR_IS_FATAL ANY)
    set(${name}_ROOT "${root}" PARENT_SCOPE)
    # Each isolated build has its packages in a new place.
    unset(${name}_DIR CACHE)
  endif()
endfunction()
find_python_package(nanobind nanobind --cmake_dir)
find_package(nanobind CONFIG REQUIRED)
find_python_package(MLX mlx --cmake-dir)
find_package(MLX CONFIG REQUIRED)

# GCC 12 sees overflows in plain string concatenation (its bug 105329).
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overflow>)

add_subdirectory(csrc/cpu)

file(GLOB sources CONFIGURE_DEPENDS
  csrc/bindings/*.cpp csrc/cache/*.cpp csrc/plan/*.cpp csrc/ops/*.cpp csrc/primitives/*.cpp)
nanobind_add_module(_ext NB_STATIC NOMINSIZE NB_DOMAIN mlx
  ${sources} csrc/launch/kernel.cpp csrc/launch/hook.cpp)
target_include_directories(_ext PRIVATE . ${MLX_INCLUDE_DIRS})
target_link_libraries(_ext PRIVATE mlx moe_cpu)
target_precompile_headers(_ext PRIVATE <mlx/ops.h> <mlx/primitives.h> <mlx/utils.h>
  <mlx/backend/cpu/encoder.h>)
# MLX's wheels are release builds, and the layout of its Metal encoder depends on that.
target_compile_definitions(_ext PRIVATE NDEBUG)

if(APPLE)
  target_sources(_ext PRIVATE csrc/launch/metal.cpp)
  # MLX's target names its frameworks by their paths inside Xcode.app, which many Macs lack.
  set_target_properties(mlx PROPERTIES INTERFACE_LINK_LIBRARIES "")
  target_link_libraries(_ext PRIVATE "-framework Metal" "-framework Foundation")
  set_target_properties(_ext PROPERTIES INSTALL_RPATH "@loader_path/../mlx/lib")
else()
  target_sources(_ext PRIVATE csrc/launch/cuda.cpp csrc/launch/cuda_transfers.cpp)
  set_target_properties(_ext PROPERTIES INSTALL_RPATH "$ORIGIN/../mlx/lib")
endif()

install(TARGETS _ext LIBRARY DESTINATION mlx_moe)
install(DIRECTORY metal cuda portable DESTINATION mlx_moe/shaders)

file(CONFIGURE OUTPUT _built_for.py CONTENT "MLX_VERSION = \"@MLX_VERSION@\"\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_built_for.py DESTINATION mlx_moe)
