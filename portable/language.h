// The few words that let the headers in this folder compile as Metal, as CUDA and as host C++.
#pragma once

#if defined(__METAL_VERSION__)
#include <metal_stdlib>
#define MOE_FUNC METAL_FUNC
#define MOE_DEVICE device
#define MOE_THREAD thread
#define MOE_CONSTANT constant constexpr const
#define MOE_BIT_CAST(Type, value) as_type<Type>(value)
#elif defined(__CUDACC_RTC__)
#define MOE_FUNC __forceinline__
#define MOE_DEVICE
#define MOE_THREAD
#define MOE_CONSTANT constexpr
#define MOE_BIT_CAST(Type, value) as_type<Type>(value)
#else
#include <cstddef>
#include <cstdint>
#define MOE_FUNC inline __attribute__((always_inline))
#define MOE_DEVICE
#define MOE_THREAD
#define MOE_CONSTANT constexpr
#define MOE_BIT_CAST(Type, value) __builtin_bit_cast(Type, value)
#endif
