#include "aten/coverage.h"

#include <fmt/core.h>

#include <string>

namespace spotweld::aten {
namespace {

// Each lists operators without their overloads, between spaces.
constexpr std::string_view kNotForBool =
    " addcmul addmv arange convolution cumprod cumsum dot hardtanh index_reduce kthvalue linspace logspace "
    "max_pool2d_with_indices max_pool3d_with_indices median mv nanmedian range reflection_pad1d reflection_pad2d "
    "reflection_pad3d relu replication_pad1d replication_pad2d replication_pad3d threshold topk trace vdot ";
constexpr std::string_view kNotForIntegers =
    " _adaptive_avg_pool2d _adaptive_avg_pool3d _prelu_kernel adaptive_max_pool2d adaptive_max_pool3d "
    "fractional_max_pool2d fractional_max_pool3d histc huber_loss lerp max_unpool2d max_unpool3d smooth_l1_loss "
    "soft_margin_loss ";
constexpr std::string_view kNotForHalves =
    " _cdist_forward _pdist_forward _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa "
    "avg_pool3d histogram ";
// These copy a 0-d tensor before they look at its dtype.
constexpr std::string_view kTrivialWithoutDimensions = " cumprod cumsum kthvalue ";
constexpr std::string_view kSpecialForHalves = " special_entr special_i0e special_i1 special_i1e special_xlog1py ";

}  // namespace

bool eager_lacks(std::string_view name, DType dtype, bool zero_dimensional) {
  if (!name.starts_with("aten.")) return false;
  name.remove_prefix(name.find('.') + 1);
  const std::string word = fmt::format(" {} ", name.substr(0, name.find('.')));
  const auto is_in = [&](std::string_view list) { return list.find(word) != std::string_view::npos; };
  if (zero_dimensional && is_in(kTrivialWithoutDimensions)) return false;
  if (is_half(dtype)) return name.starts_with("special_") ? !is_in(kSpecialForHalves) : is_in(kNotForHalves);
  return !is_float(dtype) && (is_in(kNotForIntegers) || (dtype == DType::Bool && is_in(kNotForBool)));
}

}  // namespace spotweld::aten
