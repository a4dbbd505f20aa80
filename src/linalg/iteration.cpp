#include "linalg/iteration.h"

#include <cmath>
#include <utility>

namespace spotweld::linalg {
namespace {

constexpr double kNegligible = 1e-140;  // Beside a norm of 1. The square of anything larger is a normal number.
constexpr int64_t kMaxSweepsPerValue = 30;

// The rotation that turns (f, g) into (length, 0).
Rotation clearing(double f, double g, double& length) {
  if (g == 0) {
    length = f;
    return {};
  }
  const double squares = f * f + g * g;
  const double norm = squares > kNegligible * kNegligible ? std::sqrt(squares) : std::hypot(f, g);
  length = f == 0 ? norm : std::copysign(norm, f);
  return {f / length, g / length};
}

// A block that does not split, seen from the end at which a sweep starts.
struct Chase {
  const Band& band;
  int64_t start;
  int64_t direction;
  int64_t last;  // The steps to the other end.

  int64_t at(int64_t step) const { return start + direction * step; }
  double& d(int64_t step) const { return band.diagonal.data[at(step)]; }
  double& e(int64_t step) const { return band.beside.data[at(step) - (direction < 0 ? 1 : 0)]; }  // Towards the next.
};

struct EigenPair {
  double value;
  Rotation vector;
};

// Of [a b; b c], the eigenvalue that is larger in magnitude.
EigenPair dominant_pair(double a, double b, double c) {
  const double spread = std::sqrt((a - c) * (a - c) + 4 * b * b);
  const bool is_highest = a + c >= 0;
  const bool first_is_higher = a >= c;
  // The eigenvector whose eigenvalue is nearer to `c`.
  const double slope = spread == 0 ? 0 : -2 * b / (a - c + (first_is_higher ? spread : -spread));
  const double cosine = 1 / std::sqrt(1 + slope * slope);
  const Rotation near_last{slope * cosine, cosine};
  return {(a + c + (is_highest ? spread : -spread)) / 2,
          is_highest == first_is_higher ? Rotation{-near_last.s, near_last.c} : near_last};
}

void finish_symmetric_pair(const Band& band, int64_t k, Rotated& vectors) {
  const double a = band.diagonal(k);
  const double b = std::exchange(band.beside(k), 0);
  const double c = band.diagonal(k + 1);
  const EigenPair pair = dominant_pair(a, b, c);
  band.diagonal(k) = pair.value;
  band.diagonal(k + 1) = a / pair.value * c - b / pair.value * b;
  vectors.rotate(k, k + 1, pair.vector);
}

// With Wilkinson's shift, from the far end, where an eigenvalue converges.
void sweep_symmetric(const Chase& chase, Rotated& vectors) {
  const int64_t last = chase.last;
  const double gap = (chase.d(last - 1) - chase.d(last)) / (2 * chase.e(last - 1));
  double lead = chase.d(0) - chase.d(last) + chase.e(last - 1) / (gap + std::copysign(std::hypot(gap, 1.0), gap));
  double moved = 0;  // From the diagonal element ahead to the one behind.
  Rotation turn{1, 1};
  for (int64_t k = 0; k < last; ++k) {
    const double kept = turn.c * chase.e(k);
    double length = 0;
    turn = clearing(lead, turn.s * chase.e(k), length);
    // Here eager's rotation keeps a negative length only if it turns by less than an eighth.
    if (length < 0 && std::abs(turn.c) <= std::abs(turn.s)) {
      turn = {-turn.c, -turn.s};
      length = -length;
    }
    if (k > 0) chase.e(k - 1) = length;
    const double own = chase.d(k) - moved;
    const double mixed = (chase.d(k + 1) - own) * turn.s + 2 * turn.c * kept;
    moved = turn.s * mixed;
    chase.d(k) = own + moved;
    lead = turn.c * mixed - kept;
    vectors.rotate(chase.at(k), chase.at(k + 1), turn);
  }
  chase.d(last) -= moved;
  chase.e(last - 1) = lead;
}

void finish_bidiagonal_pair(const Band& band, int64_t k, Rotated& left, Rotated& right) {
  double f = band.diagonal(k);
  const double g = std::exchange(band.beside(k), 0);
  double h = band.diagonal(k + 1);
  const bool mirrored = std::abs(h) > std::abs(f);
  if (mirrored) std::swap(f, h);
  const double scale = std::max(std::abs(f), std::abs(g));
  const double x = f / scale;
  const double y = g / scale;
  const double z = h / scale;
  Rotation v = dominant_pair(x * x, x * y, y * y + z * z).vector;
  if (v.c < 0) v = {-v.c, -v.s};
  double largest = 0;
  const Rotation u = clearing(f * v.c + g * v.s, h * v.s, largest);
  band.diagonal(k) = largest;
  band.diagonal(k + 1) = f / largest * h;
  left.rotate(k, k + 1, mirrored ? Rotation{v.s, v.c} : u);
  right.rotate(k, k + 1, mirrored ? Rotation{u.s, u.c} : v);
}

// Of [f g; 0 h], where g is not 0.
double smaller_singular_value(double f, double g, double h) {
  const double sum = std::abs(f) + std::abs(h);
  const double difference = std::abs(f) - std::abs(h);
  return 2 * std::abs(f) / (std::sqrt(sum * sum + g * g) + std::sqrt(difference * difference + g * g)) * std::abs(h);
}

// Demmel and Kahan's sweep subtracts nothing, so it keeps tiny singular values accurate.
void sweep_unshifted(const Chase& chase, Rotated& left, Rotated& right) {
  Rotation of_columns;
  Rotation of_rows;
  for (int64_t k = 0; k < chase.last; ++k) {
    double length = 0;
    of_columns = clearing(chase.d(k) * of_columns.c, chase.e(k), length);
    if (k > 0) chase.e(k - 1) = of_rows.s * length;
    of_rows = clearing(of_rows.c * length, chase.d(k + 1) * of_columns.s, chase.d(k));
    right.rotate(chase.at(k), chase.at(k + 1), of_columns);
    left.rotate(chase.at(k), chase.at(k + 1), of_rows);
  }
  const double corner = chase.d(chase.last) * of_columns.c;
  chase.d(chase.last) = corner * of_rows.c;
  chase.e(chase.last - 1) = corner * of_rows.s;
}

void sweep_shifted(const Chase& chase, double shift, Rotated& left, Rotated& right) {
  double lead = (std::abs(chase.d(0)) - shift) * (std::copysign(1.0, chase.d(0)) + shift / chase.d(0));
  double bulge = chase.e(0);
  for (int64_t k = 0; k < chase.last; ++k) {
    double length = 0;
    const Rotation of_columns = clearing(lead, bulge, length);
    if (k > 0) chase.e(k - 1) = length;
    const double above = of_columns.c * chase.e(k) - of_columns.s * chase.d(k);
    const double next = of_columns.c * chase.d(k + 1);
    const Rotation of_rows =
        clearing(of_columns.c * chase.d(k) + of_columns.s * chase.e(k), of_columns.s * chase.d(k + 1), chase.d(k));
    lead = of_rows.c * above + of_rows.s * next;
    chase.d(k + 1) = of_rows.c * next - of_rows.s * above;
    if (k + 1 < chase.last) {
      bulge = of_rows.s * chase.e(k + 1);
      chase.e(k + 1) *= of_rows.c;
    }
    right.rotate(chase.at(k), chase.at(k + 1), of_columns);
    left.rotate(chase.at(k), chase.at(k + 1), of_rows);
  }
  chase.e(chase.last - 1) = lead;
}

// Estimates the least singular value. If an element off the diagonal is negligible beside the estimate so far, it
// becomes zero, and the result is negative.
double least_value_or_split(const Chase& chase, double tolerance) {
  double running = std::abs(chase.d(0));
  double least = running;
  for (int64_t k = 0; k < chase.last && least > 0; ++k) {
    if (std::abs(chase.e(k)) < tolerance * running) {
      chase.e(k) = 0;
      return -1;
    }
    running = std::abs(chase.d(k + 1)) * (running / (running + std::abs(chase.e(k))));
    least = std::min(least, running);
  }
  return least;
}

}  // namespace

bool diagonalize_symmetric(const Band& band, Rotated& vectors) {
  const Matrix<double> d = band.diagonal;
  const auto splits_after = [&](int64_t k) {
    const double beside = band.beside(k);
    const double bound = band.roundoff * band.roundoff * std::abs(d(k) * d(k + 1)) + kNegligible * kNegligible;
    if (beside * beside <= bound) band.beside(k) = 0;
    return band.beside(k) == 0;
  };
  int64_t sweeps = kMaxSweepsPerValue * d.rows;
  for (int64_t first = 0, last = 0; first < d.rows; first = ++last) {
    while (last + 1 < d.rows && !splits_after(last)) ++last;
    // Eigenvalues converge at the end that is smaller, one after the other.
    const int64_t inward = std::abs(d(last)) < std::abs(d(first)) ? -1 : 1;
    const int64_t far = inward > 0 ? last : first;
    for (int64_t end = inward > 0 ? first : last; end != far;) {
      int64_t start = end;
      while (start != far && !splits_after(std::min(start, start + inward))) start += inward;
      if (start == end) {
        end += inward;
      } else if (start == end + inward) {
        finish_symmetric_pair(band, std::min(start, end), vectors);
      } else {
        if (sweeps-- == 0) return false;
        sweep_symmetric({band, start, -inward, std::abs(end - start)}, vectors);
      }
    }
  }
  return true;
}

bool diagonalize_bidiagonal(const Band& band, Rotated& left, Rotated& right) {
  const Matrix<double> d = band.diagonal;
  if (d.rows == 0) return true;
  const auto n = static_cast<double>(d.rows);
  const double tolerance = (band.roundoff > 1e-10 ? 10 : 100) * band.roundoff;
  const double threshold =
      std::max(kNegligible, tolerance * least_value_or_split({band, 0, 1, d.rows - 1}, 0) / std::sqrt(n));
  int64_t sweeps = kMaxSweepsPerValue * d.rows;
  std::pair<int64_t, int64_t> swept{-1, -1};
  bool downward = true;
  for (int64_t last = d.rows - 1; last > 0;) {
    int64_t first = last;
    double largest = std::abs(d(last));
    for (; first > 0 && std::abs(band.beside(first - 1)) > threshold; --first) {
      largest = std::max({largest, std::abs(d(first - 1)), std::abs(band.beside(first - 1))});
    }
    if (first > 0) band.beside(first - 1) = 0;
    if (last - first < 2) {
      if (first < last) finish_bidiagonal_pair(band, first, left, right);
      last = first - 1;
      continue;
    }
    if (first > swept.second || last < swept.first) downward = std::abs(d(first)) >= std::abs(d(last));
    const Chase chase{band, downward ? first : last, downward ? 1 : -1, last - first};
    double& corner = chase.e(chase.last - 1);
    if (std::abs(corner) <= tolerance * std::abs(chase.d(chase.last))) {
      corner = 0;
      continue;
    }
    const double least = least_value_or_split(chase, tolerance);
    if (least < 0) continue;
    if (sweeps-- == 0) return false;
    swept = {first, last};
    // Upward, it is the same sweep on the transpose.
    Rotated& rows = downward ? left : right;
    Rotated& columns = downward ? right : left;
    const double shift = smaller_singular_value(chase.d(chase.last - 1), corner, chase.d(chase.last));
    if (n * tolerance * least <= band.roundoff * largest || shift * shift < band.roundoff * chase.d(0) * chase.d(0)) {
      sweep_unshifted(chase, rows, columns);
    } else {
      sweep_shifted(chase, shift, rows, columns);
    }
  }
  return true;
}

void rotate_to_upper(const Band& band, Rotated& left) {
  for (int64_t k = 0; k + 1 < band.diagonal.rows; ++k) {
    const Rotation turn = clearing(band.diagonal(k), band.beside(k), band.diagonal(k));
    band.beside(k) = turn.s * band.diagonal(k + 1);
    band.diagonal(k + 1) *= turn.c;
    left.rotate(k, k + 1, turn);
  }
}

}  // namespace spotweld::linalg
