#include "loops/match_domains.h"

#include <algorithm>
#include <array>

#include "loops/analysis.h"

namespace spotweld::loops {
namespace {

// One digit of a variable: the variable is the sum of its digits times their scales.
struct Digit {
  int var = 0;
  Expr scale = 1;
  Expr extent = 1;
  int pair = -1;  // Digits of the two kernels with the same number move together.
};

struct Side {
  const Kernel& kernel;
  std::vector<Digit> digits;

  explicit Side(const Kernel& of) : kernel(of) {
    for (int var = 0; var < of.rank(); ++var) digits.push_back({var, 1, of.extents[var]});
  }
  bool in_row(const Digit& digit) const { return digit.var >= kernel.parallel; }

  // The innermost digit without a partner that `accept` takes.
  template <class Accept>
  std::optional<size_t> last_free(const Accept& accept) const {
    for (size_t k = digits.size(); k-- > 0;) {
      if (digits[k].pair < 0 && accept(digits[k])) return k;
    }
    return std::nullopt;
  }
  std::optional<size_t> last_free() const {
    return last_free([](const Digit&) { return true; });
  }

  // Pairs the lowest `extent` values of digit k, and leaves the rest of it free.
  void take(size_t k, const Expr& extent, int pair) {
    const Digit whole = digits[k];
    digits[k] = {whole.var, whole.scale, extent, pair};
    if (extent == whole.extent) return;
    digits.insert(digits.begin() + static_cast<ptrdiff_t>(k),
                  {whole.var, whole.scale * extent, exact_quotient(whole.extent, extent).value()});
  }
};

class Matcher {
 public:
  Matcher(const Kernel& first, const Kernel& second) : a_(first), b_(second) {}

  // Pairs digits that move the two addresses by the same amount.
  void align(const Expr& in_first, const Expr& in_second) {
    const auto stride = [](const Expr& index, const Digit& digit) {
      return slope(index, VarKind::Loop, digit.var).value_or(0) * digit.scale;
    };
    for (bool progress = true; progress;) {
      progress = false;
      for (size_t k = 0; k < a_.digits.size() && !progress; ++k) {
        const Expr step = stride(in_first, a_.digits[k]);
        if (a_.digits[k].pair >= 0 || step == 0) continue;
        const auto other = b_.last_free([&](const Digit& digit) { return stride(in_second, digit) == step; });
        progress = other && pair(k, *other);
      }
    }
  }

  // Pairs what is left in order, since any pairing of unrelated loops is as good as another.
  void align_rest() {
    while (true) {
      const auto in_first = a_.last_free([&](const Digit& digit) { return !a_.kernel.tile || !a_.in_row(digit); });
      const auto in_second = b_.last_free();
      if (!in_first || !in_second || !pair(*in_first, *in_second)) return;
    }
  }

  std::optional<SharedDomain> result() {
    if (!complete(a_, b_) || !complete(b_, a_) || !rows_agree()) return std::nullopt;
    for (Side* side : {&a_, &b_}) {
      for (Digit& digit : side->digits) {
        if (digit.pair < 0) digit.pair = pairs_++;
      }
    }
    SharedDomain domain;
    Coords values(pairs_);
    if (a_.kernel.tile) {
      domain = {a_.kernel.extents, a_.kernel.parallel};
      for (const Digit& digit : a_.digits) {
        values[digit.pair] = mod(floor_div(a_.kernel.var(digit.var), digit.scale), digit.extent);
      }
    } else {
      // The kernel that has a row decides the roles, and the order within them.
      const Side& lead = b_.kernel.has_row() && !a_.kernel.has_row() ? b_ : a_;
      for (const Digit& digit : lead.digits) {
        values[digit.pair] = Expr::counter(VarKind::Loop, static_cast<int>(domain.extents.size()), digit.extent);
        domain.extents.emplace_back(digit.extent);
        domain.parallel += lead.in_row(digit) ? 0 : 1;
      }
    }
    domain.first = variables(a_, values);
    domain.second = variables(b_, values);
    return domain;
  }

 private:
  bool pair(size_t in_first, size_t in_second) {
    Expr shorter = a_.digits[in_first].extent;
    Expr longer = b_.digits[in_second].extent;
    if (!exact_quotient(longer, shorter)) std::swap(shorter, longer);
    if (!exact_quotient(longer, shorter)) return false;
    a_.take(in_first, shorter, pairs_);
    b_.take(in_second, shorter, pairs_++);
    return true;
  }

  // All of a side is paired, or all but its row, where the other side runs once for each row.
  static bool complete(const Side& side, const Side& other) {
    if (!side.last_free()) return true;
    return !other.kernel.has_row() &&
           std::ranges::all_of(side.digits, [&](const Digit& digit) { return (digit.pair < 0) == side.in_row(digit); });
  }

  bool rows_agree() const {
    std::array<std::vector<int>, 2> rows;
    for (const Side* side : {&a_, &b_}) {
      for (const Digit& digit : side->digits) {
        if (side->in_row(digit)) rows.at(side == &a_ ? 0 : 1).push_back(digit.pair);
      }
    }
    if (a_.kernel.tile) return rows[1].empty() && std::ranges::all_of(rows[0], [](int pair) { return pair < 0; });
    if (rows[0].empty() || rows[1].empty()) return true;
    if (has_ordered_row(b_.kernel)) return rows[0] == rows[1];
    return std::ranges::is_permutation(rows[0], rows[1]);
  }

  static Coords variables(const Side& side, const Coords& values) {
    Coords vars(side.kernel.rank());
    for (const Digit& digit : side.digits) vars[digit.var] = vars[digit.var] + values[digit.pair] * digit.scale;
    return vars;
  }

  Side a_;
  Side b_;
  int pairs_ = 0;
};

}  // namespace

std::optional<SharedDomain> match_domains(const Kernel& first, const Kernel& second) {
  Matcher matcher(first, second);
  // What flows between the kernels must line up, so it chooses first; shared reads only ought to.
  for (const bool flows : {true, false}) {
    for (const Instr& a : first.body) {
      if (a.buffer < 0 || a.is<ins::Store>() != flows || (first.tile && !flows)) continue;
      for (const Instr& b : second.body) {
        if (b.buffer == a.buffer) matcher.align(a.index, b.index);
      }
    }
  }
  matcher.align_rest();
  return matcher.result();
}

}  // namespace spotweld::loops
