// Math functions of F32 and F64, as inline vector code. accuracy.h states how close each is.
#pragma once

#include "cpu/instructions.h"

namespace spotweld::cpu {

// The C library's result, computed in F64 one lane at a time.
Vec library(Routine routine, std::initializer_list<Vec> operands);

// Exact.
Vec fmod(const Vec& a, const Vec& b);
Vec nextafter(const Vec& from, const Vec& towards);
std::vector<Vec> frexp(const Vec& x);

}  // namespace spotweld::cpu
