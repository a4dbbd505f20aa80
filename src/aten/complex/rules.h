// The rules for calls that take or give complex numbers. Such a call never reaches a real rule as it is: without a rule
// here, it is unsupported. A complex operand or result is a tensor of pairs (graph/complex.h).
#pragma once

#include "aten/complex/number.h"
#include "aten/rules.h"

namespace spotweld::aten::complex {

const Rules& all_complex_rules();
// Whether the call is one for these rules.
bool takes(const std::string& name, const Arguments& arguments);
// As apply_rule.
std::vector<Tensor> apply_complex_rule(const std::string& name, const Arguments& arguments);

bool is_complex_argument(const Arguments& args, std::string_view name);
// A tensor or a number, real or not, with parts of this dtype or else of the first result's.
Complex argument(const Arguments& args, std::string_view name, DType part);
Complex argument(const Arguments& args, std::string_view name);
// The pairs of the first result.
Tensor result(const Arguments& args, const Complex& z);
// Leaves the call to eager, which raises, unless these tensors have the result's dtype.
void require_result_dtype(const Arguments& args, std::initializer_list<std::string_view> names);

// The call with a real number or tensor in place of each of the arguments `names`, which are separated by spaces, and
// with real results. No other argument may be complex.
class RealCall {
 public:
  using Projection = std::function<Tensor(const Complex&)>;
  RealCall(const Arguments& args, std::string_view names, const Projection& projection);

  Arguments arguments() const { return args_->with(call_, operands_, results_); }
  std::vector<Tensor> run() const { return apply_rule(call_.name, arguments()); }

 private:
  void project(op::Argument& argument, const Projection& projection);

  const Arguments* args_;
  op::Call call_;
  std::vector<CallOperand> operands_;
  std::vector<Type> results_;
};

inline Tensor real_part(const Complex& z) { return z.real; }
inline Tensor imaginary_part(const Complex& z) { return z.imag; }

void add_elementwise_rules(Rules& rules);
void add_fourier_rules(Rules& rules);
void add_linear_rules(Rules& rules);
void add_product_rules(Rules& rules);

}  // namespace spotweld::aten::complex
