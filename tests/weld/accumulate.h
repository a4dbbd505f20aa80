// A kernel that is written by hand, for files that tests make without the compiler.
#pragma once

#include "plan/features.h"
#include "plan/plan.h"
#include "weld/contents.h"

namespace spotweld::weld {

// for (i = begin; i < end; ++i) { if (buffers[0][i] < 0) return 1; buffers[1][i] += buffers[0][i]; } return 0;
#if defined(__aarch64__)
constexpr const char* kTarget = "neon";
inline const CodeImage kAccumulate{{
    0x04, 0x14, 0x40, 0xa9,  //       ldp x4, x5, [x0]
    0x86, 0x78, 0x61, 0xf8,  // next: ldr x6, [x4, x1, lsl 3]
    0x26, 0x01, 0xf8, 0xb7,  //       tbnz x6, 63, fault
    0xa7, 0x78, 0x61, 0xf8,  //       ldr x7, [x5, x1, lsl 3]
    0xe7, 0x00, 0x06, 0x8b,  //       add x7, x7, x6
    0xa7, 0x78, 0x21, 0xf8,  //       str x7, [x5, x1, lsl 3]
    0x21, 0x04, 0x00, 0x91,  //       add x1, x1, 1
    0x3f, 0x00, 0x02, 0xeb,  //       cmp x1, x2
    0x2b, 0xff, 0xff, 0x54,  //       b.lt next
    0x00, 0x00, 0x80, 0x52,  //       mov w0, 0
    0xc0, 0x03, 0x5f, 0xd6,  //       ret
    0x20, 0x00, 0x80, 0x52,  // fault: mov w0, 1
    0xc0, 0x03, 0x5f, 0xd6,  //       ret
}};
#else
constexpr const char* kTarget = "avx2";
inline const CodeImage kAccumulate{{
    0x48, 0x8b, 0x0f,        //       mov rcx, [rdi]
    0x48, 0x8b, 0x7f, 0x08,  //       mov rdi, [rdi + 8]
    0x48, 0x8b, 0x04, 0xf1,  // next: mov rax, [rcx + 8*rsi]
    0x48, 0x85, 0xc0,        //       test rax, rax
    0x78, 0x0f,              //       js fault
    0x48, 0x01, 0x04, 0xf7,  //       add [rdi + 8*rsi], rax
    0x48, 0xff, 0xc6,        //       inc rsi
    0x48, 0x39, 0xd6,        //       cmp rsi, rdx
    0x7c, 0xeb,              //       jl next
    0x31, 0xc0, 0xc3,        //       xor eax, eax; ret
    0x6a, 0x01, 0x58, 0xc3,  // fault: push 1; pop rax; ret
}};
#endif

// A target that this version does not know needs a feature of its own name.
inline Code code_for(const std::string& target, std::vector<Bytes> plans) {
  return {target, find_isa(target) ? features_of(*find_isa(target)) : std::vector{target}, std::move(plans)};
}

}  // namespace spotweld::weld
