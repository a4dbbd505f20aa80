#include "loops/stages.h"

#include <algorithm>
#include <ranges>

#include "loops/analysis.h"
#include "loops/footprint.h"
#include "loops/reindex.h"

namespace spotweld::loops {
namespace {

constexpr int64_t kMaxRecomputation = 2;  // The windows of a producer together, as a multiple of its domain.

int64_t floor_of(int64_t a, int64_t b) { return floor_div(a, b).value(); }

// A contraction's columns come in whole panels.
int64_t granule_of(const Kernel& kernel, int var) {
  return kernel.tile && var == kernel.parallel - 1 ? kernel.tile->lanes : 1;
}

// Each variable that can be cut, and the second also with the first as a batch. Lengths are left open.
std::vector<Window> axes_of(const Kernel& kernel) {
  std::vector<Window> axes;
  for (int var = 0; var < kernel.parallel; ++var) {
    const int64_t granule = granule_of(kernel, var);
    const int64_t extent = kernel.extents[var].value();
    if (extent % granule != 0 || extent == granule) continue;
    axes.push_back({var, granule, extent / granule});
    if (var == 1) axes.push_back({.var = var, .granule = granule, .slices = extent / granule, .tiles_per_batch = 1});
  }
  return axes;
}

Box box_of(const Kernel& kernel, const Window& window, int64_t tile) {
  Box box = whole_domain(kernel);
  const int64_t first = window.start(tile).value() * window.granule;
  box[window.var] = {first, first + window.length * window.granule - 1};
  if (window.tiles_per_batch) box[0] = {window.batch(tile).value(), window.batch(tile).value()};
  return box;
}

// Sets the window's length and motion, and returns whether each tile's window then holds the slices that it `reads`.
bool fit(Window& window, const std::vector<Range>& reads) {
  const int64_t run = window.tiles_per_batch.value_or(std::ssize(reads));
  const int64_t middle = (run - 1) / 2;  // Away from the borders, where padding shortens what is read.
  window.advance = run == 1 ? 0 : reads[middle + 1].lo - reads[middle].lo;
  window.offset = reads[run / 2].lo - run / 2 * window.advance;
  window.length = 1;
  for (const Range& read : reads) window.length = std::max(window.length, read.hi - read.lo + 1);
  if (window.length > window.slices || window.length * run > kMaxRecomputation * window.slices) return false;
  return std::ranges::all_of(std::views::iota(int64_t{0}, std::ssize(reads)), [&](int64_t tile) {
    const int64_t first = (window.batch(tile) * window.slices + window.start(tile)).value();
    return reads[tile].within(first, first + window.length - 1);
  });
}

}  // namespace

Shape Window::extents(const Kernel& kernel) const {
  Shape own = kernel.extents;
  own[var] = length * granule;
  if (tiles_per_batch) own[0] = 1;
  return own;
}

bool can_be_stage(const Kernel& kernel, const std::vector<Buffer>& buffers) {
  const auto is_plain = [&](const Instr& instr) {
    const bool overwrites =
        instr.is<ins::Store>() && (buffers[instr.buffer].origin == Origin::Input || buffers[instr.buffer].updated);
    return !overwrites && !depends_on_sizes(instr.index) && !instr.is<ins::Attend>() && !instr.is<ins::Sort>() &&
           !instr.is<ins::Search>() && !instr.is<ins::Quantize>() && !instr.is<ins::ByteProduct>() &&
           (instr.buffer < 0 || buffers[instr.buffer].length.is_constant());
  };
  return !kernel.prepare && !kernel.scatters && kernel.stages.empty() && !can_fault(kernel.body) &&
         std::ranges::all_of(kernel.extents, &Expr::is_constant) && std::ranges::all_of(kernel.body, is_plain);
}

std::vector<Window> windows_of(const Kernel& kernel, Range tiles) {
  std::vector<Window> windows;
  for (Window window : axes_of(kernel)) {
    const int64_t batch = window.tiles_per_batch ? kernel.extents[0].value() : 1;
    for (int64_t count = 2; count <= std::min(window.slices, tiles.hi / batch); ++count) {
      if (window.slices % count != 0 || count * batch < tiles.lo) continue;
      window.length = window.advance = window.slices / count;
      if (window.tiles_per_batch) window.tiles_per_batch = count;
      windows.push_back(window);
    }
  }
  return windows;
}

Expr Stages::Slicing::local_index(const Expr& index, const Expr& tile) const {
  const Expr within = place(index) - (window.batch(tile) * window.slices + window.start(tile)) * stride;
  return period ? floor_div(index, *period) * (window.length * stride) + within : within;
}

int64_t Stages::Slicing::local_length(const Buffer& buffer) const {
  return (period ? ceil_div(buffer.length, *period).value() : 1) * window.length * stride;
}

Stages::Stages(const Kernel& last, const Window& window, const std::vector<Buffer>& buffers)
    : buffers_(&buffers),
      tiles_(window.slices / window.length * (window.tiles_per_batch ? last.extents[0].value() : 1)),
      members_{{&last, window}} {}

// Nothing, unless each slice of the domain stores into a slice of its own of every result.
std::optional<Stages::Slicings> Stages::slice(const Kernel& producer, const Window& window) const {
  const int spare = producer.rank();
  Coords vars = counters(VarKind::Loop, producer.extents);
  const Expr number = Expr::counter(VarKind::Loop, spare, window.slices);
  vars[window.var] = number * window.granule + Expr::counter(VarKind::Loop, window.var, window.granule);
  const Expr slice_number = window.tiles_per_batch ? vars[0] * window.slices + number : number;
  Slicings slicings;
  for (const Instr& store : producer.body) {
    if (!store.is<ins::Store>()) continue;
    const Expr index = substitute(store.index, VarKind::Loop, vars);
    Slicing slicing{window, coefficient(index, VarKind::Loop, spare).value_or(0)};
    if (slicing.stride <= 0) return std::nullopt;
    const auto is_divided = [&] {
      return (slicing.place(index) - slice_number * slicing.stride).range().within(0, slicing.stride - 1);
    };
    if (!is_divided() && !window.tiles_per_batch) slicing.period = slicing.stride * window.slices;
    const Slicing& known = slicings.emplace(store.buffer, slicing).first->second;
    if (!is_divided() || known.stride != slicing.stride || known.period != slicing.period) return std::nullopt;
  }
  return slicings;
}

// For each tile. Nothing, if one reads none.
std::optional<std::vector<Range>> Stages::slices_read(const Slicings& slicings) const {
  std::vector<Range> reads(tiles_, {INT64_MAX, INT64_MIN});
  for (const auto& [kernel, window] : members_) {
    for (const Instr& load : kernel->body) {
      const auto found = slicings.find(load.buffer);
      if (found == slicings.end()) continue;
      const Slicing& slicing = found->second;
      const Footprint footprint(kernel->body, load.mask, slicing.place(load.index));
      for (int64_t tile = 0; tile < tiles_; ++tile) {
        const std::optional<Range> range = footprint.over(box_of(*kernel, window, tile));
        if (!range) continue;
        reads[tile] = {std::min(reads[tile].lo, floor_of(range->lo, slicing.stride)),
                       std::max(reads[tile].hi, floor_of(range->hi, slicing.stride))};
        if (reads[tile].hi - reads[tile].lo + 1 >= slicing.window.slices) return std::nullopt;
      }
    }
  }
  if (std::ranges::any_of(reads, [](const Range& read) { return read.lo > read.hi; })) return std::nullopt;
  return reads;
}

std::optional<Window> Stages::prepend(const Kernel& producer) {
  for (Window window : axes_of(producer)) {
    if (window.tiles_per_batch) {
      const int64_t batch = producer.extents[0].value();
      if (tiles_ % batch != 0) continue;
      window.tiles_per_batch = tiles_ / batch;
    }
    std::optional<Slicings> slicings = slice(producer, window);
    const std::optional<std::vector<Range>> reads = slicings ? slices_read(*slicings) : std::nullopt;
    if (!slicings || !reads || !fit(window, *reads)) continue;
    for (auto& entry : *slicings) entry.second.window = window;
    slicings_.merge(*slicings);
    members_.push_back({&producer, window});
    return window;
  }
  return std::nullopt;
}

int64_t Stages::local_bytes() const {
  int64_t bytes = 0;
  for (const auto& [id, slicing] : slicings_) {
    bytes += slicing.local_length((*buffers_)[id]) * byte_size((*buffers_)[id].type.dtype);
  }
  return bytes;
}

Kernel Stages::build(std::vector<Buffer>& buffers) const {
  const Expr tile = outer_tile(tiles_);
  Kernel whole{{tiles_}, 1};
  for (const auto& [original, window] : members_ | std::views::reverse) {
    Kernel kernel = *original;
    for (Instr& access : kernel.body) {
      const auto found = slicings_.find(access.buffer);
      if (found != slicings_.end()) access.index = found->second.local_index(access.index, tile);
    }
    Shape extents = window.extents(kernel);
    Coords vars = counters(VarKind::Loop, extents);
    vars[window.var] = window.start(tile) * window.granule + vars[window.var];
    if (window.tiles_per_batch) vars[0] = window.batch(tile);
    whole.stages.push_back(reindex(kernel, std::move(extents), kernel.parallel, vars));
    for (const Location& location : kernel.locations) {
      if (std::ranges::count(whole.locations, location) == 0) whole.locations.push_back(location);
    }
  }
  for (const auto& [id, slicing] : slicings_) {
    buffers[id].length = slicing.local_length(buffers[id]);
    buffers[id].type.shape = {buffers[id].length};
  }
  return whole;
}

}  // namespace spotweld::loops
