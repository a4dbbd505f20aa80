// The table of rules. A rule writes one PyTorch operator in graph primitives; each family has a file in rules/.
//
// A rule reports a call that eager rejects with the error that eager raises (Index, Value or Runtime), and the compiled
// program then raises it. An Unsupported error leaves the call to eager.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "aten/arguments.h"

namespace spotweld::aten {

// A rule may return a result in a wider dtype, with other axes of size 1, or before broadcasting. It is then rounded,
// once, and shaped as the call's result type says.
struct Results {
  // NOLINTBEGIN(google-explicit-constructor): most rules return one tensor
  Results(const Tensor& tensor) : tensors{tensor} {}
  Results(std::initializer_list<Tensor> list) : tensors(list) {}
  Results(std::vector<Tensor> list) : tensors(std::move(list)) {}
  // NOLINTEND(google-explicit-constructor)
  std::vector<Tensor> tensors;
};

class Rules {
 public:
  using Rule = std::function<Results(const Arguments&)>;

  // `names` are separated by spaces, and may leave out "aten." and ".default".
  void add(std::string_view names, const Rule& rule);
  const std::map<std::string, Rule>& by_name() const { return rules_; }

 private:
  std::map<std::string, Rule> rules_;
};

const Rules& all_rules();

// One tensor for each of the call's results, with exactly its dtype and shape.
std::vector<Tensor> apply_rule(const std::string& name, const Arguments& arguments);

// Converts and reshapes as described at Results.
Tensor conform(const Tensor& tensor, const Type& type);

// Eager has no kernel for other dtypes, and the error that it raises is best left to it.
// Counts a negative position from the end.
Expr from_the_start(const Expr& position, const Expr& size);
// The same for an index, which raises as in eager if it is out of range.
Expr checked_index(Builder& builder, const Expr& index, const Expr& size);

void require_float(const Tensor& x);
void require_same_dtype(const Tensor& a, const Tensor& b);

void add_activation_rules(Rules& rules);
void add_arithmetic_rules(Rules& rules);
void add_assembly_rules(Rules& rules);
void add_attention_rules(Rules& rules);
void add_convolution_rules(Rules& rules);
void add_creation_rules(Rules& rules);
void add_detection_rules(Rules& rules);
void add_distinct_rules(Rules& rules);
void add_gather_rules(Rules& rules);
void add_gradient_rules(Rules& rules);
void add_grouped_rules(Rules& rules);
void add_linear_system_rules(Rules& rules);
void add_loss_rules(Rules& rules);
void add_matmul_rules(Rules& rules);
void add_normalization_rules(Rules& rules);
void add_number_rules(Rules& rules);
void add_orthogonal_rules(Rules& rules);
void add_pointwise_rules(Rules& rules);
void add_pooling_rules(Rules& rules);
void add_random_rules(Rules& rules);
void add_reduction_rules(Rules& rules);
void add_resampling_rules(Rules& rules);
void add_scan_rules(Rules& rules);
void add_scatter_rules(Rules& rules);
void add_segment_rules(Rules& rules);
void add_sorting_rules(Rules& rules);
void add_special_rules(Rules& rules);
void add_view_rules(Rules& rules);

}  // namespace spotweld::aten
