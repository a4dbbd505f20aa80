// Matrix products and attention.
#include <cmath>

#include "aten/formulas.h"
#include "aten/rules.h"

namespace spotweld::aten {
namespace {

bool is_known(const Tensor& x, double value) {
  const auto known = x.constant();
  return known && known->as_float() == value;
}

// beta * self + alpha * product. As in BLAS, a beta of zero ignores `self`, NaN included.
Tensor add_product(const Arguments& args, const Tensor& product, DType factors) {
  const Tensor alpha = args.scalar("alpha", factors).widened();
  const Tensor beta = args.scalar("beta", factors).widened();
  const Tensor scaled = is_known(alpha, 1) ? product : product * alpha;
  if (is_known(beta, 0)) return scaled;
  const Tensor addend = args.promoted("self");
  if (is_known(beta, 1)) return scaled + addend;
  return scaled + (beta.constant() ? addend * beta : where(eq(beta, 0), 0, addend * beta));
}

// Eager converts the factors to the result's dtype only where an operand is a vector.
Tensor add_product(const Arguments& args, const Tensor& product) {
  return add_product(args, product, arithmetic_type(args.dtype()));
}

Rules::Rule accumulating(std::string_view left, std::string_view right) {
  return [left, right](const Arguments& args) {
    require_same_dtype(args.self(), args.tensor(left));
    return add_product(args, matmul(args.tensor(left), args.tensor(right)));
  };
}

Tensor times_vector(const Tensor& matrix, const Tensor& vector) {
  require_same_dtype(matrix, vector);
  if (matrix.rank() == 2 && is_float(matrix.dtype())) return matmul(matrix, vector.unsqueeze(1)).select(-1, 0);
  return sum(matrix.widened() * vector.widened(), {matrix.rank() - 1}).select(-1, 0);
}

// The sum over a batch of products is one product with a longer inner axis.
Tensor sum_of_products(const Arguments& args) {
  const Tensor a = args.tensor("batch1");
  const Tensor b = args.tensor("batch2");
  const Expr inner = a.size(0) * a.size(2);
  return add_product(args, matmul(a.transpose(0, 1).reshape({a.size(1), inner}), b.reshape({inner, b.size(2)})));
}

// Query, key and value are [batch, head, position, feature]. Several of the query's heads may share one of the others'.
Tensor for_each_head(const Arguments& args, std::string_view name) {
  const Tensor shared = args.tensor(name);
  const Expr heads = args.tensor("query").size(1);
  const Expr group = floor_div(heads, shared.size(1));
  return shared.remap(1, heads, [&](const Expr& head) { return floor_div(head, group); });
}

Tensor attention_scale(const Arguments& args) {
  if (args.has("scale")) return args.parameter("scale");
  const Tensor query = args.tensor("query");
  const DType dtype = arithmetic_type(query.dtype());
  const Tensor features = iota(args.builder(), {}, query.size(-1)).to(DType::F64);
  const std::optional<Scalar> known = features.constant();
  return known ? full(args.builder(), Scalar::of_float(dtype, 1 / std::sqrt(known->as_float())))
               : (1 / sqrt(features)).to(dtype);
}

Tensor attention_scores(const Arguments& args) {
  if (args.real("dropout_p") != 0) fail(ErrorKind::Unsupported, "eager has no dropout in this kernel");
  const Tensor query = args.tensor("query");
  require_float(query);
  Tensor scores = matmul(query, for_each_head(args, "key").transpose(-1, -2));
  scores = scores * attention_scale(args);
  if (args.flag("is_causal")) scores = where(positions(scores, -1) <= positions(scores, -2), scores, -kInfinity);
  if (!args.has("attn_mask")) return scores;
  require_float(args.tensor("attn_mask"));
  return scores + args.parameter("attn_mask");
}

Results attention(const Arguments& args) {
  // Dividing after the second product saves a pass over the scores, and rounds half types where eager does.
  const MaskedWeights row = masked_weights(attention_scores(args), 3);
  const Tensor mixed = matmul(row.weights.to(args.tensor("query").dtype()), for_each_head(args, "value"));
  return {mixed * (1 / row.total), row.shift + log(row.total)};
}

// What flex_attention does with the results of its score and mask functions.
Results attend_to_visible(const Arguments& args) {
  const Tensor values = args.tensor("value");
  require_float(values);
  const MaskedWeights row = masked_weights(where(args.tensor("visible"), args.tensor("scores"), -kInfinity), 3);
  const Tensor mixed = matmul(row.weights.to(values.dtype()), values);
  return {mixed * (1 / row.total), row.largest + log(row.total), row.largest};
}

// The weights are found again from the scores and each row's logarithm of their total.
Results attention_backward(const Arguments& args) {
  const Tensor query = args.tensor("query");
  const Tensor gradient = args.tensor("grad_out");
  const Tensor weights = exp(attention_scores(args) - args.tensor("logsumexp").unsqueeze(3));
  const Tensor expected = sum(gradient.widened() * args.tensor("out").widened(), {3});
  const Tensor surplus = matmul(gradient, for_each_head(args, "value").transpose(-1, -2)) - expected;
  const Tensor scores = (weights * surplus).to(query.dtype());
  // The heads of a group are one longer run of queries.
  const auto over_queries = [&](const Tensor& left, const Tensor& right) {
    const Expr heads = args.tensor("key").size(1);
    const Expr queries = floor_div(query.size(1), heads) * query.size(2);
    const auto grouped = [&](const Tensor& x) { return x.reshape({x.size(0), heads, queries, x.size(3)}); };
    return matmul(grouped(left).transpose(-1, -2), grouped(right));
  };
  const Tensor scale = attention_scale(args);
  return {matmul(scores, for_each_head(args, "key")) * scale, over_queries(scores, query) * scale,
          over_queries(weights.to(query.dtype()), gradient)};
}

}  // namespace

void add_matmul_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add("mm bmm", [](Args args) { return matmul(args.self(), args.tensor("mat2")); });
  rules.add("_int_mm", [](Args args) { return matmul(args.promoted("self"), args.promoted("mat2")); });
  rules.add("addmm", accumulating("mat1", "mat2"));
  rules.add("baddbmm", accumulating("batch1", "batch2"));
  rules.add("addbmm", sum_of_products);
  rules.add("mv", [](Args args) { return times_vector(args.self(), args.tensor("vec")); });
  rules.add("addmv", [](Args args) {
    return add_product(args, times_vector(args.tensor("mat"), args.tensor("vec")), args.dtype());
  });
  rules.add("addr", [](Args args) {
    return add_product(args, args.promoted("vec1").unsqueeze(1) * args.promoted("vec2"), args.dtype());
  });
  rules.add("dot", [](Args args) { return times_vector(args.self(), args.tensor("tensor")); });
  rules.add("vdot", [](Args args) { return times_vector(args.self(), args.tensor("other")); });
  rules.add("spotweld.attend.default", attend_to_visible);
  rules.add("_scaled_dot_product_flash_attention_for_cpu", attention);
  rules.add("_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward);
}

}  // namespace spotweld::aten
