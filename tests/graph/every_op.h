// A graph's text, with every kind of op and of attribute.
#pragma once

#include <string_view>

namespace spotweld {

constexpr std::string_view kEveryOp = R"(size s0 in [2, 512]
size s1 in [0, 9] like 4
input %0: f32[4, 6]{1, 4; 3} name="x"
input %1: bf16[s0, 8]{8, 1} name="w" constant
input %2: number i64[]
input %3: object f32[] on cuda:1
%4: f32[4, 6] = constant -0.0 @ "model.py":12
%5: i64[4, 6] = iota d1
%6: i64[s0] = random stream=2
%7: bool[4, 6] = lt %0, %4
%8: f32[4, 6], %9: i32[4, 6] = frexp %0
%10: f32[4, 6] = check %0, %7 runtime:"too large"
%11: bf16[8, s0] = view %1 [d1, d0]
%12: f32[7, 6] = pad %0 [1, 0] -inf
%13: f32[4, 12] = concat %0, %4 axis=1
%14: f32[4], %15: i64[4] = reduce %0 argmax [1]
%16: f32[4, 6] = reduce %0, %4 dot [] tile=[4, 16]
%17: f32[4, 6] = scan %0 axis=1 initial=[0.0] {
  input %0: f32[]
  input %1: f32[]
  %2: f32[] = add %0, %1
  return %2
}
%18: i64[4, 6] = sort %0 axis=1 descending ordering=top_unsorted count=2
%19: i64[4, 6] = search %0, %4 right
%20: f32[4, 6] = gather %0, %5 [d0, _] wrap fault=index:"out of range"
%21: f32[7, 6] = scatter %12, %0, %5 [_, d1] combine=add
%22: f32[s0, s0] = matmul %1, %11
%23: f32[1, 2, 9] = constant nan
%24: f32[4, 1, 3] = constant 1e-05
%25: f32[1, 4, 3] = convolution %23, %24 stride=[2] dilation=[2] groups=2
%26: f32[4] = pack %14 2*d0
%27: f32[4, 6]{6, 1} = place %10
%28: i32[2]{1; 4} = alias %27 byte_offset=16
%29: f32[2]{1}, %30: number bool[] = call %28, %3, %2 "my.op.default" (self=$0, dims=[1, [-2], []], eps=1.0, "A b"=none, flag=true, dtype=bf16, mode="tanh") aliases=[0, -1] id=7 opaque effectful
%31: f32[4, 6]{6, 1} = call %0 "aten.alias.default" () @ "model.py":13 {
  input %0: f32[4, 6]
  return %0
}
%32: f32[6, 4] = attention %0, %4, %10 zero_if_masked tile=[4, 16] {
  input %0: f32[]
  return %0
}
%33: f32[4, 6] = undefined
%34: i64[] = constant 1
%35: f32[4, 6] = branch %34, %33 {
  input %0: f32[4, 6]
  return %0
} {
  input %0: f32[4, 6]
  %1: f32[4, 6] = neg %0
  return %1
}
%36: bool[] = constant false
%37: f32[4, 6] = loop %36, %35 {
  input %0: f32[4, 6]
  %1: bool[] = constant false
  return %1, %0
}
%38: f32[4, 6]{6, 1} = call %0 "higher_order.invoke_subgraph" ("*args"=[^0, "block", $0]) {
  input %0: f32[4, 6]
  return %0
}
%39: f32[1, 4, 3] = library %23, %24 convolution stride=[2] dilation=[1] padding=[0] scale=0.5 causal
%40: f32[4, 6]{6, 1} = place %0
%41: f32[8, 6]{6, 1} = start %40 gather group="0" ranks=2 reduction="sum" root=1 members=[3, 0] counts=[20, 4] pinned
%42: f32[8, 6]{6, 1} = wait %41
%43: f32[3, 16] = constant 1.0
%44: i8[3, 16], %45: f32[3], %46: i32[3] = quantize %43
%47: u8[3, 8] = constant 9
%48: f32[3] = quantized_dot %44, %47, %46, %45, %45 bits=4 group_axes=0 tile=[1, 16]
%49: f32[4, 6], %50: f32[4], %51: f32[4] = attention %0, %4, %10, %34, %34 spans partial {
  input %0: f32[]
  return %0
}
%52: f32[2, 4, 6] = codelet %0 {
  input %0: f32[]
  %1: f32[] = add %0, %0
  return %0, %1
}
read_size %2 s1 runtime:"bad size"
require s0 - s1 index:"too long"
call "aten.check" (size=[(2*s1 + 1), 3])
write %0, %17
return %27, %29
)";

}  // namespace spotweld
