// Hopper's asynchronous instructions, each behind one name.
#pragma once

#include "cuda/fragments.h"
#include "metal/matmul/format.h"

namespace moe::hopper {

MOE_FUNC uint shared_address(const void* at) { return __cvta_generic_to_shared(at); }

MOE_FUNC void store_shared(uint to, const uint (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

// Fills `Bytes` bytes of shared memory: `present` of them from `from`, and the rest with zeros.
// Only 16-byte copies bypass the L1 cache, whose few weight rows limit how many others are in
// flight. The compiler would turn an `if` in place of `wanted` into a branch.
template <int Bytes>
MOE_FUNC void copy_async(uint to, const void* from, uint present, bool wanted = true) {
#define MOE_COPY(cache)                                                   \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p cp.async." cache \
               ".shared.global.L2::256B [%0], [%1], %2, %3; }" ::"r"(to), \
               "l"(from), "n"(Bytes), "r"(present), "r"(uint(wanted)))
  if constexpr (Bytes == 16) {
    MOE_COPY("cg");
  } else {
    MOE_COPY("ca");
  }
#undef MOE_COPY
}

// `base` + `count` * `stride`, which the compiler would work out ahead and hold in registers.
template <typename T>
MOE_FUNC T* strided(T* base, uint count, uint stride) {
  size_t result;
  asm("mad.wide.u32 %0, %1, %2, %3;"
      : "=l"(result)
      : "r"(count), "r"(stride * uint(sizeof(T))), "l"(__cvta_generic_to_global(base)));
  return static_cast<T*>(__cvta_global_to_generic(result));
}

// The compiler would move a plain load to just before its use.
MOE_FUNC float load_here(const float* from) {
  float value;
  asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(value) : "l"(from));
  return value;
}

MOE_FUNC void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Shows finished copies to the matrix units, which read through another proxy.
MOE_FUNC void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Opens each time that a set number have arrived. Its openings are even and odd in turn.
struct Barrier {
  ulong state;

  MOE_FUNC void expect(uint arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }
  MOE_FUNC void arrive(bool wanted = true) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
            shared_address(this)),
        "r"(uint(wanted))
        : "memory");
  }
  // Returns at once. The arrival counts when this thread's copies have landed.
  MOE_FUNC void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  MOE_FUNC void await(uint parity) {
    asm volatile(
        "{ .reg .pred open; again: mbarrier.try_wait.parity.shared.b64 open, [%0], %1;"
        " @!open bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Unlike __byte_perm, a selector with its top bit set gives eight copies of its byte's top bit.
MOE_FUNC uint permuted(uint word, uint selectors) {
  uint result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(selectors));
  return result;
}

// Read anew, so that what follows from it is not held in registers from tile to tile.
MOE_FUNC uint thread_index() {
  uint index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

MOE_FUNC uint multiprocessors() {
  uint count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}

template <int Count>
MOE_FUNC void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
MOE_FUNC void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

MOE_FUNC void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MOE_FUNC void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
MOE_FUNC void await_wgmma() {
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
MOE_FUNC T* kept(T* address) {
  size_t held = __cvta_generic_to_global(address);
  asm("" : "+l"(held));
  return static_cast<T*>(__cvta_global_to_generic(held));
}

// Only the first `Threads` threads meet here.
template <int Threads>
MOE_FUNC void meet() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

// Barriers 0 and 1 are taken.
MOE_FUNC bool any_in_warpgroup(bool condition) {
  uint any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(uint(condition)), "r"(2 + threadIdx.x / 128));
  // The vote shows the compiler that all lanes agree.
  return __any_sync(~0u, any);
}

// Describes rows of 128 bytes whose 16-byte pieces are swizzled, in groups of eight rows.
MOE_FUNC unsigned long swizzled_rows(uint address) {
  return (address >> 4) | (1ul << 16) | (64ul << 32) | (1ul << 62);
}

// clang-format off
#define MOE_SUMS_AT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MOE_SUMS_8 MOE_SUMS_AT(0)
#define MOE_SUMS_16 MOE_SUMS_8, MOE_SUMS_AT(4)
#define MOE_SUMS_32 MOE_SUMS_16, MOE_SUMS_AT(8), MOE_SUMS_AT(12)
#define MOE_SUMS_48 MOE_SUMS_32, MOE_SUMS_AT(16), MOE_SUMS_AT(20)
#define MOE_SUMS_64 MOE_SUMS_48, MOE_SUMS_AT(24), MOE_SUMS_AT(28)
#define MOE_SUMS_80 MOE_SUMS_64, MOE_SUMS_AT(32), MOE_SUMS_AT(36)
#define MOE_SUMS_96 MOE_SUMS_80, MOE_SUMS_AT(40), MOE_SUMS_AT(44)
#define MOE_SUMS_112 MOE_SUMS_96, MOE_SUMS_AT(48), MOE_SUMS_AT(52)
#define MOE_SUMS_128 MOE_SUMS_112, MOE_SUMS_AT(56), MOE_SUMS_AT(60)
#define MOE_SUMS_144 MOE_SUMS_128, MOE_SUMS_AT(64), MOE_SUMS_AT(68)
#define MOE_SUMS_160 MOE_SUMS_144, MOE_SUMS_AT(72), MOE_SUMS_AT(76)
#define MOE_SUMS_176 MOE_SUMS_160, MOE_SUMS_AT(80), MOE_SUMS_AT(84)
#define MOE_SUMS_192 MOE_SUMS_176, MOE_SUMS_AT(88), MOE_SUMS_AT(92)
#define MOE_LIST_8 "%0,%1,%2,%3"
#define MOE_LIST_16 MOE_LIST_8 ",%4,%5,%6,%7"
#define MOE_LIST_32 MOE_LIST_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define MOE_LIST_48 MOE_LIST_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define MOE_LIST_64 MOE_LIST_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define MOE_LIST_80 MOE_LIST_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define MOE_LIST_96 MOE_LIST_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define MOE_LIST_112 MOE_LIST_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define MOE_LIST_128 MOE_LIST_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define MOE_LIST_144 MOE_LIST_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define MOE_LIST_160 MOE_LIST_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define MOE_LIST_176 MOE_LIST_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define MOE_LIST_192 MOE_LIST_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define MOE_WGMMA_OF(types, rows, operands, adds_at, transpose)                            \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #adds_at ", 0;"                          \
               " wgmma.mma_async.sync.aligned.m64n" #rows types                            \
               " {" MOE_LIST_##rows "}, " operands ", p, 1, 1" transpose "; }"             \
               : MOE_SUMS_##rows                                                           \
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]),       \
                 "l"(x), "r"(uint(adds)))
#define MOE_WGMMA(rows, operands, adds_at)                                                 \
  if constexpr (BM == rows && is_same_v<X, half>)                                          \
    MOE_WGMMA_OF("k16.f32.f16.f16", rows, operands, adds_at, ", 0");                       \
  if constexpr (BM == rows && is_same_v<X, bfloat>)                                        \
    MOE_WGMMA_OF("k16.f32.bf16.bf16", rows, operands, adds_at, ", 0");                     \
  if constexpr (BM == rows && is_same_v<X, E4M3>)                                          \
    MOE_WGMMA_OF("k32.f32.e4m3.e4m3", rows, operands, adds_at, "")
// clang-format on

// The product of 64 weight rows, in a warpgroup's registers, and `BM` rows of x, 32 bytes deep. It
// is added to the sums, or else replaces them.
template <typename X, int BM>
MOE_FUNC void multiply(float (&sums)[BM / 2], const uint (&weights)[4], unsigned long x,
                       bool adds = true) {
  static_assert(BM == 8 || (BM <= 192 && BM % 16 == 0));
  MOE_WGMMA(8, "{%4,%5,%6,%7}, %8", 9);
  MOE_WGMMA(16, "{%8,%9,%10,%11}, %12", 13);
  MOE_WGMMA(32, "{%16,%17,%18,%19}, %20", 21);
  MOE_WGMMA(48, "{%24,%25,%26,%27}, %28", 29);
  MOE_WGMMA(64, "{%32,%33,%34,%35}, %36", 37);
  MOE_WGMMA(80, "{%40,%41,%42,%43}, %44", 45);
  MOE_WGMMA(96, "{%48,%49,%50,%51}, %52", 53);
  MOE_WGMMA(112, "{%56,%57,%58,%59}, %60", 61);
  MOE_WGMMA(128, "{%64,%65,%66,%67}, %68", 69);
  MOE_WGMMA(144, "{%72,%73,%74,%75}, %76", 77);
  MOE_WGMMA(160, "{%80,%81,%82,%83}, %84", 85);
  MOE_WGMMA(176, "{%88,%89,%90,%91}, %92", 93);
  MOE_WGMMA(192, "{%96,%97,%98,%99}, %100", 101);
}

}  // namespace moe::hopper
