// The two things that depend on the host's instruction set: switching stacks, and flushing.
#pragma once

#include "state.h"

namespace __metalsim {

#if defined(__x86_64__)

constexpr int saved_words = 7;  // Six registers, then the address to resume at.
constexpr int resume_word = 6;
constexpr int entry_padding_words = 1;  // Where a call would have left its return address.
constexpr u64 flush_bits = 0x8040;      // MXCSR: flush results and treat operands as zero.

// Ends in a jump, which predicts better here than a return to another fiber's caller.
__attribute__((naked, noinline)) static void switch_stack(void** save, void* resume) {
  asm("push %rbp\n push %rbx\n push %r12\n push %r13\n push %r14\n push %r15\n"
      "mov %rsp, (%rdi)\n mov %rsi, %rsp\n"
      "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbx\n pop %rbp\n"
      "pop %rcx\n jmp *%rcx");
}

inline u64 float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(u64 mode) { __builtin_ia32_ldmxcsr(u32(mode)); }

#elif defined(__aarch64__)

constexpr int saved_words = 20;  // x19 to x30, then d8 to d15.
constexpr int resume_word = 11;
constexpr int entry_padding_words = 0;
constexpr u64 flush_bits = 1 << 24;  // FPCR.FZ

__attribute__((naked, noinline)) static void switch_stack(void** save, void* resume) {
  asm("sub sp, sp, #160\n"
      "stp x19, x20, [sp]\n stp x21, x22, [sp, #16]\n stp x23, x24, [sp, #32]\n"
      "stp x25, x26, [sp, #48]\n stp x27, x28, [sp, #64]\n stp x29, x30, [sp, #80]\n"
      "stp d8, d9, [sp, #96]\n stp d10, d11, [sp, #112]\n"
      "stp d12, d13, [sp, #128]\n stp d14, d15, [sp, #144]\n"
      "mov x2, sp\n str x2, [x0]\n mov sp, x1\n"
      "ldp x19, x20, [sp]\n ldp x21, x22, [sp, #16]\n ldp x23, x24, [sp, #32]\n"
      "ldp x25, x26, [sp, #48]\n ldp x27, x28, [sp, #64]\n ldp x29, x30, [sp, #80]\n"
      "ldp d8, d9, [sp, #96]\n ldp d10, d11, [sp, #112]\n"
      "ldp d12, d13, [sp, #128]\n ldp d14, d15, [sp, #144]\n"
      "add sp, sp, #160\n br x30");
}

inline u64 float_mode() { return __builtin_arm_rsr64("fpcr"); }
inline void set_float_mode(u64 mode) { __builtin_arm_wsr64("fpcr", mode); }

#else
#error "metalsim runs on x86-64 and arm64"
#endif

// Lays out a stack on which switch_stack will start `function`.
inline void* new_stack(u8* top, void (*function)()) {
  void** frame = reinterpret_cast<void**>(top) - entry_padding_words - saved_words;
  frame[resume_word] = reinterpret_cast<void*>(function);
  return frame;
}

}  // namespace __metalsim

// clang calls this to round to bfloat where the CPU has no instruction for it.
extern "C" __bf16 __truncsfbf2(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  const unsigned rounded = is_nan ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
  return __builtin_bit_cast(__bf16, static_cast<unsigned short>(rounded >> 16));
}
