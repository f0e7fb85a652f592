// Hopper's asynchronous instructions, each behind one name.
#pragma once

#include "metal/common.h"

namespace moe::hopper {

// Copies `Bytes` bytes to shared memory, or writes zeros and reads nothing if not `present`.
template <int Bytes>
MOE_FUNC void copy_async(uint to, const void* from, bool present) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(present ? 16 : 0));
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                 "n"(Bytes), "r"(present ? Bytes : 0));
  }
}

MOE_FUNC void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Also shows the finished copies to the matrix units, which read through another proxy.
template <int Pending>
MOE_FUNC void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int Count>
MOE_FUNC void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
MOE_FUNC void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

MOE_FUNC void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MOE_FUNC void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
MOE_FUNC void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of `sums` across a wait that it knows nothing about.
template <int Count>
MOE_FUNC void pin(float (&sums)[Count]) {
  MOE_UNROLL
  for (int i = 0; i < Count; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

MOE_FUNC void pin(uint (&weights)[2][4]) {
  MOE_UNROLL
  for (int i = 0; i < 8; i++) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
}

// Makes the compiler hold an address in registers, where it would work it out again at each use.
template <typename T>
MOE_FUNC const T* kept(const T* address) {
  size_t held = __cvta_generic_to_global(address);
  asm("" : "+l"(held));
  return static_cast<const T*>(__cvta_global_to_generic(held));
}

// All threads of the threadgroup meet here, from whichever branch they are in.
MOE_FUNC void meet() { asm volatile("bar.sync 0;" ::: "memory"); }

// Only the first `Threads` threads meet here.
template <int Threads>
MOE_FUNC void meet_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

// Describes rows of 128 bytes whose 16-byte pieces are swizzled, in groups of eight rows.
MOE_FUNC unsigned long swizzled_rows(uint address) {
  return (address >> 4) | (1ul << 16) | (64ul << 32) | (1ul << 62);
}

// clang-format off
#define MOE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MOE_SUMS_8(i) MOE_SUMS_4(i), MOE_SUMS_4(i + 4)
#define MOE_SUMS_16(i) MOE_SUMS_8(i), MOE_SUMS_8(i + 8)
#define MOE_SUMS_24(i) MOE_SUMS_16(i), MOE_SUMS_8(i + 16)
#define MOE_SUMS_32(i) MOE_SUMS_16(i), MOE_SUMS_16(i + 16)
#define MOE_SUMS_40(i) MOE_SUMS_32(i), MOE_SUMS_8(i + 32)
#define MOE_SUMS_48(i) MOE_SUMS_32(i), MOE_SUMS_16(i + 32)
#define MOE_SUMS_64(i) MOE_SUMS_32(i), MOE_SUMS_32(i + 32)
#define MOE_SUMS_80(i) MOE_SUMS_64(i), MOE_SUMS_16(i + 64)
#define MOE_SUMS_96(i) MOE_SUMS_64(i), MOE_SUMS_32(i + 64)
#define MOE_LIST_4 "%0,%1,%2,%3"
#define MOE_LIST_8 MOE_LIST_4 ",%4,%5,%6,%7"
#define MOE_LIST_16 MOE_LIST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define MOE_LIST_24 MOE_LIST_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define MOE_LIST_32 MOE_LIST_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define MOE_LIST_40 MOE_LIST_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define MOE_LIST_48 MOE_LIST_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define MOE_LIST_64 MOE_LIST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define MOE_LIST_80 MOE_LIST_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define MOE_LIST_96 MOE_LIST_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define MOE_WGMMA_OF(type, rows, count, operands)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type          \
               " {" MOE_LIST_##count "}, " operands ", 1, 1, 1, 0;"                        \
               : MOE_SUMS_##count(0)                                                       \
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(x))
#define MOE_WGMMA(rows, count, operands)                                                   \
  if constexpr (Rows == rows && is_same_v<X, half>) MOE_WGMMA_OF("f16", rows, count, operands); \
  if constexpr (Rows == rows && is_same_v<X, bfloat>) MOE_WGMMA_OF("bf16", rows, count, operands)
// clang-format on

// Adds the product of 64 weight lines, in a warpgroup's registers, and `Rows` rows of x, 16 deep.
template <typename X, int Rows>
MOE_FUNC void multiply(float (&sums)[Rows / 2], const uint (&weights)[4], unsigned long x) {
  static_assert(Rows == 8 || (Rows <= 192 && Rows % (Rows <= 96 ? 16 : 32) == 0));
  MOE_WGMMA(8, 4, "{%4,%5,%6,%7}, %8");
  MOE_WGMMA(16, 8, "{%8,%9,%10,%11}, %12");
  MOE_WGMMA(32, 16, "{%16,%17,%18,%19}, %20");
  MOE_WGMMA(48, 24, "{%24,%25,%26,%27}, %28");
  MOE_WGMMA(64, 32, "{%32,%33,%34,%35}, %36");
  MOE_WGMMA(80, 40, "{%40,%41,%42,%43}, %44");
  MOE_WGMMA(96, 48, "{%48,%49,%50,%51}, %52");
  MOE_WGMMA(128, 64, "{%64,%65,%66,%67}, %68");
  MOE_WGMMA(160, 80, "{%80,%81,%82,%83}, %84");
  MOE_WGMMA(192, 96, "{%96,%97,%98,%99}, %100");
}

}  // namespace moe::hopper
