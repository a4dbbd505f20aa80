// Math functions of F32 and F64, as inline vector code. docs/math.md states how close each is.
#pragma once

#include "cpu/instructions.h"

namespace spotweld::cpu {

// The C library's result, computed in F64 one lane at a time.
Vec library(Routine routine, std::initializer_list<Vec> operands);

// exact.cpp
Vec fmod(const Vec& a, const Vec& b);
Vec nextafter(const Vec& from, const Vec& towards);
std::vector<Vec> frexp(const Vec& x);

// exponential.cpp
Vec exp(const Vec& x);
Vec exp2(const Vec& x);
Vec expm1(const Vec& x);
Vec sinh(const Vec& x);
Vec cosh(const Vec& x);

// logarithm.cpp
Vec log(const Vec& x);
Vec log2(const Vec& x);
Vec log10(const Vec& x);
Vec log1p(const Vec& x);
Vec asinh(const Vec& x);
Vec acosh(const Vec& x);
Vec atanh(const Vec& x);
Vec pow(const Vec& x, const Vec& y);

// sigmoid.cpp
Vec tanh(const Vec& x);
Vec erf(const Vec& x);
Vec erfc(const Vec& x);

// trigonometry.cpp
Vec sin(const Vec& x);
Vec cos(const Vec& x);
Vec tan(const Vec& x);
Vec asin(const Vec& x);
Vec acos(const Vec& x);
Vec atan(const Vec& x);
Vec atan2(const Vec& y, const Vec& x);
Vec hypot(const Vec& x, const Vec& y);

}  // namespace spotweld::cpu
