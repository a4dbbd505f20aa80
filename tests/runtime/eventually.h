// Waiting in tests for what other threads must do sooner or later.
#pragma once

#include <fmt/core.h>
#include <sys/types.h>

#include <chrono>
#include <fstream>
#include <string>
#include <thread>

namespace spotweld::runtime {

// The limit only turns a hang into a failure.
template <class Condition>
[[nodiscard]] bool eventually(const Condition& holds) {
  const auto limit = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  for (; !holds(); std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    if (std::chrono::steady_clock::now() > limit) return false;
  }
  return true;
}

// A thread that spins or yields is running, as the kernel sees it.
inline bool is_asleep(pid_t thread) {
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/self/task/{}/stat", thread)), status);
  return status.find(") S ") != std::string::npos;
}

}  // namespace spotweld::runtime
