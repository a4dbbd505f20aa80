#include "support/error.h"

namespace spotweld {

void broken_invariant(const char* what) { fail(ErrorKind::Internal, "broken invariant: {}", what); }

}  // namespace spotweld
