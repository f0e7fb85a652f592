cmake_minimum_required(VERSION 3.25)
project(moe_cpu_checks CXX)

add_subdirectory(../../csrc/cpu moe_cpu)
foreach(check check_cast check_matmul check_parallel)
  add_executable(${check} ${check}.cpp)
  target_link_libraries(${check} moe_cpu)
endforeach()
