// A saved file, loaded: the weights and code that all of its sessions share. Any number of threads may use it at once.
#pragma once

#include <atomic>
#include <mutex>

#include "weld/call.h"
#include "weld/checked_file.h"

namespace spotweld::weld {

class Module {
 public:
  explicit Module(CheckedFile file);
  explicit Module(const std::filesystem::path& path, Loading how = Loading::Read) : Module(CheckedFile(path, how)) {}

  const CheckedFile& file() const { return file_; }
  const Contents& contents() const { return file_.contents(); }
  const std::string& target() const { return code_.target; }
  bool is_for_gpu() const { return entries_[0].variants()[0].plan().architecture != 0; }
  const std::vector<LoadedEntry>& entries() const { return entries_; }
  // Without a name, the only entry. If there is no such entry, a Guard error lists those that there are.
  const LoadedEntry& entry(std::optional<std::string_view> name = std::nullopt) const;
  // In Contents::state, or likewise an error.
  size_t find_state(std::string_view name) const;

  runtime::WorkspacePool& workspaces() { return workspaces_; }
  // Gives a call of `variant` its weights, and returns the results of its prepare steps. The first call runs those, so
  // that loading runs none of the file's code.
  const runtime::Prepared& bind_weights(const LoadedVariant& variant, const Caller& caller, Call& call);

 private:
  struct Preparation {
    std::atomic<bool> is_done = false;
    runtime::Prepared results;
  };
  void move_to_gpu(const Caller& caller, const runtime::GpuPlace& place);
  void prepare(const LoadedVariant& variant, const Caller& caller, const runtime::GpuPlace& place);
  void bind(const LoadedVariant& variant, Call& call) const;

  CheckedFile file_;
  const Code& code_;
  std::vector<LoadedEntry> entries_;
  runtime::WorkspacePool workspaces_;
  std::mutex prepare_mutex_;               // Whoever holds it has a ForkDelay too.
  std::vector<Preparation> preparations_;  // One for each variant.
  int gpu_ = 0;                            // Of the first call.
  std::vector<Tensor> weights_on_gpu_;
};

}  // namespace spotweld::weld
