cmake_minimum_required(VERSION 3.25)
project(moe_cpu_checks CXX)

if(WITH_EXTENSION)
  add_subdirectory(../.. extension)
  # That check needs the type of each primitive that is cast to, and MLX exports only some.
  target_compile_options(_ext PRIVATE -fno-sanitize=vptr)
else()
  add_subdirectory(../../csrc/cpu moe_cpu)
endif()
foreach(check check_cast check_matmul check_parallel)
  add_executable(${check} ${check}.cpp)
  target_link_libraries(${check} moe_cpu)
endforeach()
