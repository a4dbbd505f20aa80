// Rewrites neighbouring kernels as the stages of one, which computes their results a tile at a time.
//
// The last kernel's domain is cut into outer tiles along one variable. Each earlier kernel then computes only the
// slices of its result that the tile reads, into memory that the next tile reuses. Neighbouring tiles may compute a
// slice twice.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "loops/program.h"

namespace spotweld::loops {

// The part of a kernel's domain that belongs to each outer tile.
struct Window {
  int var = 0;
  int64_t granule = 1;  // A slice is this many values of the variable.
  int64_t slices = 1;   // In the whole domain.
  int64_t length = 1;   // In one window.
  int64_t advance = 1;  // From one tile to the next...
  int64_t offset = 0;   // ...and where the first would start. Windows are pushed back inside the domain.
  // Variable 0 may be a batch, which each tile takes one value of. Then this many tiles share a value.
  std::optional<int64_t> tiles_per_batch = std::nullopt;

  Expr batch(const Expr& tile) const { return tiles_per_batch ? floor_div(tile, *tiles_per_batch) : 0; }
  Expr start(const Expr& tile) const {
    return clamp((tiles_per_batch ? mod(tile, *tiles_per_batch) : tile) * advance + offset, 0, slices - length);
  }
  Shape extents(const Kernel& kernel) const;
};

// Whether a kernel may be a stage: its sizes are fixed, it cannot fault, and it overwrites nothing that was read.
bool can_be_stage(const Kernel& kernel, const std::vector<Buffer>& buffers);

// The ways to cut a kernel into equal tiles, for numbers of tiles within `tiles`.
std::vector<Window> windows_of(const Kernel& kernel, Range tiles);

// Grows from the last kernel backwards. The kernels must outlive it.
class Stages {
 public:
  Stages(const Kernel& last, const Window& window, const std::vector<Buffer>& buffers);

  int64_t tiles() const { return tiles_; }
  // Adds a kernel whose results only the stages so far read. Nothing, if a tile needs too much of them.
  std::optional<Window> prepend(const Kernel& producer);
  // Of the buffers that pass between the stages, for one tile.
  int64_t local_bytes() const;

  // The kernel. It shortens the buffers that pass between the stages.
  Kernel build(std::vector<Buffer>& buffers) const;

 private:
  struct Member {
    const Kernel* kernel;
    Window window;
  };
  // How a buffer between stages is divided: slice n is the elements [n * stride, (n + 1) * stride) of each period.
  struct Slicing {
    Window window;
    int64_t stride = 1;
    std::optional<int64_t> period = std::nullopt;

    Expr place(const Expr& index) const { return period ? mod(index, *period) : index; }
    Expr local_index(const Expr& index, const Expr& tile) const;
    int64_t local_length(const Buffer& buffer) const;
  };
  using Slicings = std::map<int, Slicing>;

  std::optional<Slicings> slice(const Kernel& producer, const Window& window) const;
  std::optional<std::vector<Range>> slices_read(const Slicings& slicings) const;

  const std::vector<Buffer>* buffers_;
  int64_t tiles_;
  std::vector<Member> members_;  // The last kernel first.
  Slicings slicings_;
};

}  // namespace spotweld::loops
