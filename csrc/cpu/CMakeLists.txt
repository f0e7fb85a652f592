find_package(Threads REQUIRED)

file(GLOB MOE_CPU_SOURCES CONFIGURE_DEPENDS *.cpp)
add_library(moe_cpu STATIC ${MOE_CPU_SOURCES})
set_target_properties(moe_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(moe_cpu PUBLIC cxx_std_20)
target_include_directories(moe_cpu PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/../..)
target_link_libraries(moe_cpu PUBLIC Threads::Threads)

# A format's file needs no other mention.
file(GLOB formats CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} formats/*.h)
list(TRANSFORM formats REPLACE ".+" "#include \"csrc/cpu/\\0\"\n")
string(JOIN "" includes ${formats})
file(CONFIGURE OUTPUT generated/all_formats.h CONTENT "${includes}")
target_include_directories(moe_cpu PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# The kernels write a * b + c for a fused multiply-add, and need their scalar loops vectorised.
set_property(SOURCE baseline.cpp avx2.cpp avx512.cpp
             PROPERTY COMPILE_OPTIONS -ffp-contract=fast -fno-trapping-math)

# instruction_sets.cpp asks the processor for these same features.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE avx2.cpp avx512.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c)
  set_property(SOURCE avx512.cpp APPEND PROPERTY COMPILE_OPTIONS
               -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi -mavx512vnni -mavx512bf16)
endif()
