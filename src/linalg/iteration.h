// The implicit QR iteration, on a symmetric tridiagonal matrix or an upper bidiagonal one whose norm is near 1. Shifts,
// directions and the signs of rotations are chosen as in LAPACK, since the signs of the vectors follow from them.
#pragma once

#include <cstdint>

#include "linalg/matrix.h"

namespace spotweld::linalg {

// Replaces the vectors x and y with c x + s y and c y - s x.
struct Rotation {
  double c = 1;
  double s = 0;
};

// Receives the rotations of one side's vectors, in order. This class itself drops them.
class Rotated {
 public:
  virtual ~Rotated() = default;
  virtual void rotate(int64_t /*x*/, int64_t /*y*/, Rotation /*rotation*/) {}
};

struct Band {
  Matrix<double> diagonal;  // It receives the values, in no order and with any sign.
  Matrix<double> beside;
  double roundoff;  // Of the dtype of the results.
};

// These two return false if the iteration does not converge.
bool diagonalize_symmetric(const Band& band, Rotated& vectors);
bool diagonalize_bidiagonal(const Band& band, Rotated& left, Rotated& right);

// Makes a lower bidiagonal matrix an upper one.
void rotate_to_upper(const Band& band, Rotated& left);

}  // namespace spotweld::linalg
