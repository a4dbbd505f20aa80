// A program's inputs, from the words of a command line.
#pragma once

#include <string>
#include <vector>

#include "weld/entry.h"

namespace spotweld::cli {

struct Inputs {
  std::vector<weld::Tensor> tensors;
  std::vector<std::string> files;  // Those that were read.
};

// Each word is NAME=VALUE, a VALUE for the first input that has none, or a .safetensors file that names its tensors.
// A VALUE is a .npy file, a .safetensors file with one tensor, or a number. The inputs that remain take their defaults,
// and if `invent` is set the rest are made up: random floats, and ones.
Inputs read_inputs(const weld::LoadedEntry& entry, const std::vector<std::string>& words, bool invent);

}  // namespace spotweld::cli
