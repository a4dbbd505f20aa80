#include "runtime/openmp.h"

#include <dlfcn.h>

namespace spotweld::runtime {
namespace {

template <class Function>
bool find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace

std::optional<OpenMp> OpenMp::used_by(const char* client) {
  // The handle is kept open for good, and with it the functions.
  void* own_dependencies = dlopen(client, RTLD_LAZY | RTLD_NOLOAD);
  if (own_dependencies == nullptr) return std::nullopt;
  // The dynamic linker's order, in which a preloaded library wins.
  for (void* scope : {static_cast<void*>(RTLD_DEFAULT), own_dependencies}) {
    OpenMp library;
    if (find(scope, "GOMP_parallel", library.parallel) && find(scope, "omp_get_thread_num", library.thread_number) &&
        find(scope, "omp_get_num_threads", library.team_size)) {
      find(scope, "omp_get_proc_bind", library.binding);
      return library;
    }
  }
  return std::nullopt;
}

}  // namespace spotweld::runtime
