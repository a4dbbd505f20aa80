// The state of lowering one graph or region: where each value lies, and which value owns each buffer.
#pragma once

#include <map>
#include <set>

#include "loops/lowering/draft.h"
#include "loops/program.h"
#include "loops/residence.h"
#include "loops/updates.h"

namespace spotweld::loops {

class Lowering {
 public:
  // For a whole program, whose inputs the host holds.
  Lowering(const Graph& graph, Program& program, double launch_work);
  // For a region, whose inputs lie in `inputs`. It may overwrite an input that lies in one of `targets`.
  Lowering(const Lowering& outer, const Graph& region, const std::vector<Home>& inputs,
           const std::vector<Home>& targets, int seed);

  const Graph& graph() const { return graph_; }
  Program& program() const { return program_; }
  int seed() const { return seed_; }             // The buffer that random ops load.
  bool is_region() const { return is_region_; }  // A region may not run at all.
  const std::vector<Residence>& residences() const { return residences_; }
  const Residence& residence(Value value) const { return residences_[value.id]; }
  Home& home(Value value) { return homes_[value.id]; }  // Empty while the value is not in memory.
  bool is_input(const Home& home) const { return program_.buffers[home.buffer].origin == Origin::Input; }

  int add_buffer(Buffer buffer);
  // The buffers of values that the host holds.
  std::vector<int> buffers_of(const std::vector<Value>& values) const;
  // Gives a value a new tensor of the host's as its home.
  const Home& hold(Value value, Origin origin);
  // Gives the result of a Place or Pack its home.
  const Home& destination(const Op& op);
  // A dense buffer, with the dimensions laid out in `order`.
  Home temporary(const Type& type, const std::vector<int>& order, bool constant);
  // Where to compute a stored value: where it is wanted anyway, or else laid out like what `draft` reads.
  Home choose_home(Value value, Draft& draft, const Coords& coords);
  // Lets a later op take over the buffer in which `value` lies.
  void give_ownership(Value value) { owners_[homes_[value.id].buffer] = value; }
  // Hands the memory of the operand that a result updates over to that result, if nothing needs the old elements.
  std::optional<Home> take_over(const Op& op, size_t result);

  Draft draft() const { return {graph_, homes_, seed_}; }
  // Appends the kernel to the program.
  void emit(Draft& draft);
  // The same, after a store of `value`.
  void finish(Draft& draft, const Home& home, const Coords& coords, Id value);
  void compute_into(const Home& home, Value value);
  // Computes `source` into the home chosen for `value`.
  Home pointwise(Value source, Value value);
  // A copy of a 0-d value, for the runtime to read.
  Home selector(Value value);
  void store_if_it_can_fault(Value value);

  // Has `value` replace what lies in `target`, once every op has run. It goes to a temporary first, which fusion
  // removes where it can prove that no write overtakes a read.
  void stage(Value value, const Home& target, const Location& location);
  // Stores a region's output in its target, now if no op can still read that.
  void deliver(Value output, const Home& target);
  // Runs the staged writes. They come last, since every op sees the inputs as they were on entry.
  void commit_writes();

 private:
  struct StagedWrite {
    Value value;
    Home staged;
    Home target;
  };

  Home new_home(Origin origin, const Type& type, const Expr& address, bool constant);

  const Graph& graph_;
  Program& program_;
  double launch_work_;
  bool is_region_ = false;
  int seed_ = 0;
  std::vector<Residence> residences_;
  std::vector<Home> homes_;
  std::vector<StagedWrite> writes_;
  std::map<int, Value> owners_;  // For each buffer that an op may take over, the value that it now holds.
  std::set<int> overwritten_;    // The buffers of a region's inputs that its outputs replace.
  std::optional<UpdateAnalysis> updates_;
  std::set<int> tiled_;  // The buffers that hold contractions' results.
};

// The address of an element of a tensor of the host's, in its Dim variables.
Expr address_in(const Shape& shape, std::vector<Expr> strides);

}  // namespace spotweld::loops
