#include <gmock/gmock.h>

#include <cstring>
#include <random>

#include "driver/compile.h"
#include "graph/builder.h"
#include "graph/text.h"
#include "plan/features.h"
#include "runtime/executable.h"
#include "weld/call.h"

namespace spotweld {
namespace {

constexpr int64_t kRows = 13;
constexpr int64_t kDepth = 192;
constexpr int64_t kColumns = 70;

Graph product(int bits) {
  Graph graph;
  Builder builder(graph);
  const Value x = graph.add_input("x", {DType::F32, {kRows, kDepth}, Layout{{kDepth, 1}}});
  const Value w = graph.add_input("w", {DType::F32, {kDepth, kColumns}, Layout{{kColumns, 1}}}, true);
  graph.set_bits(1, bits);
  graph.set_outputs({builder.place(builder.matmul(x, w), {kColumns, 1})});
  return graph;
}

std::vector<float> result_on(const Graph& graph, const cpu::Target& target) {
  std::vector<float> numbers(kDepth * (kRows + kColumns));
  std::mt19937 random(0);
  std::ranges::generate(numbers, [&] { return std::normal_distribution<float>()(random); });
  const runtime::Executable executable(compile(graph, target, {}));
  const Plan& plan = executable.plan();
  runtime::Sizes sizes;
  runtime::WorkspacePool workspaces;
  const weld::Caller caller{.threads = 1};
  weld::Call call(plan, sizes, caller, workspaces, {});
  call.lend(plan.inputs[0], reinterpret_cast<const std::byte*>(numbers.data()));
  call.lend(plan.inputs[1], reinterpret_cast<const std::byte*>(&numbers[kRows * kDepth]));
  executable.run(call.addresses(), sizes, executable.prepare(call.addresses(), call), call);
  std::vector<float> result(kRows * kColumns);
  std::memcpy(result.data(), call.tensor(plan.outputs[0]).data, result.size() * sizeof(float));
  return result;
}

TEST(Quantize, EveryMicroKernelGivesTheSameBits) {
  for (const int bits : {8, 4}) {
    const Graph graph = product(bits);
    const std::vector<float> want = result_on(graph, cpu::target_for(Isa::Avx2));
    EXPECT_NE(want, result_on(product(0), cpu::target_for(Isa::Avx2)));
    for (const Isa isa : {Isa::Avx2, Isa::Avx512}) {
      for (const int level : {0, 1, 2}) {
        for (const bool emulated : {true, false}) {
          cpu::Target target = cpu::target_for(isa);
          target.dot_product = level >= 1;
          target.amx = level >= 2;
          target.emulated = emulated;
          if (isa == Isa::Avx2 && (target.amx || level == 0)) continue;
          SCOPED_TRACE(to_string(target));
          if (emulated || (missing_instructions(isa) + missing_features(extra_features(target))).empty()) {
            EXPECT_EQ(result_on(graph, target), want);
          } else {
            EXPECT_FALSE(compile(graph, target, {}).kernels.empty());
          }
        }
      }
    }
  }
}

TEST(Quantize, TheTextKeepsAWeightsBits) { EXPECT_EQ(parse_graph(to_string(product(4))).inputs()[1].bits, 4); }

}  // namespace
}  // namespace spotweld
