// The three operators that torch.fft, stft and istft are made of.
#include <algorithm>
#include <cmath>

#include "aten/complex/fft.h"
#include "aten/complex/rules.h"
#include "aten/strided.h"
#include "graph/complex.h"

namespace spotweld::aten::complex {
namespace {

// The axes that a call transforms, and the order in memory of what it has computed so far.
class Transform {
 public:
  // `signal` is the shape of the side that has all the points.
  Transform(const Arguments& args, const Shape& signal) : order(axis_range(0, static_cast<int>(signal.size()))) {
    double points = 1;
    for (const int64_t given : args.integers("dim")) {
      const Expr& length = signal.at(axes.emplace_back(wrap_axis(given, static_cast<int>(signal.size()))));
      if (!length.is_constant()) fail(ErrorKind::Unsupported, "the length of the transform is dynamic");
      if (length == 0) fail(ErrorKind::Unsupported, "it has no points to transform");
      points *= static_cast<double>(length.value());
    }
    const int64_t normalization = args.integer("normalization");
    scale = normalization == 0 ? 1 : 1 / (normalization == 1 ? std::sqrt(points) : points);
    const std::vector<Expr> strides = layout_of(args.operand("self").own.type).strides;
    std::ranges::stable_sort(order, std::greater(), [&](int axis) { return estimate(strides[axis]); });
  }

  // The axis of a real signal along which half the frequencies are left out. It leaves `axes`.
  int take_last_axis() {
    if (axes.empty()) fail(ErrorKind::Unsupported, "it has no dimension to transform");
    const int axis = axes.back();
    axes.pop_back();
    return axis;
  }

  // Outer axes go first, since their signals lie side by side already.
  Complex along_all(Complex z, bool forward) {
    for (const int axis : Axes(order)) {
      if (std::ranges::count(axes, axis) != 0) z = forward ? fft(z, axis, order) : inverse_fft(z, axis, order);
    }
    return z;
  }

  Axes axes;
  Axes order;
  double scale = 1;
};

Complex signal_of(const Arguments& args, bool must_be_complex) {
  if (is_complex_argument(args, "self") != must_be_complex) fail(ErrorKind::Unsupported, "it takes the wrong dtype");
  return argument(args, "self");
}

Tensor complex_to_complex(const Arguments& args) {
  Transform transform(args, args.shape());
  return result(args, scaled(transform.along_all(signal_of(args, true), args.flag("forward")), transform.scale));
}

Tensor real_to_complex(const Arguments& args) {
  const Tensor x = signal_of(args, false).real;
  Transform transform(args, x.shape());
  const int axis = transform.take_last_axis();
  const int64_t length = x.size(axis).value();
  const Complex z = real_fft(x, axis, args.flag("onesided") ? length / 2 + 1 : length, transform.order);
  return result(args, scaled(transform.along_all(z, /*forward=*/true), transform.scale));
}

Tensor complex_to_real(const Arguments& args) {
  Transform transform(args, args.shape());
  const int axis = transform.take_last_axis();
  const int64_t length = args.shape()[axis].value();
  const Complex z = signal_of(args, true);
  if (z.real.size(axis) != length / 2 + 1) fail(ErrorKind::Unsupported, "its frequencies may not match its length");
  return inverse_real_fft(transform.along_all(z, /*forward=*/false), axis, length, transform.order) * transform.scale;
}

Rules::Rule unless_empty(Tensor (*transform)(const Arguments&)) {
  return [transform](const Arguments& args) {
    const Type type = as_pairs(args.results()[0]);
    return type.empty() ? full(args.builder(), Scalar::of_int(type.dtype, 0), type.shape) : transform(args);
  };
}

}  // namespace

void add_fourier_rules(Rules& rules) {
  rules.add("_fft_c2c", unless_empty(complex_to_complex));
  rules.add("_fft_r2c", unless_empty(real_to_complex));
  rules.add("_fft_c2r", unless_empty(complex_to_real));
}

}  // namespace spotweld::aten::complex
