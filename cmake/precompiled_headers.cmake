# Parsing the standard library and GoogleTest is much of each file's compile time, so it is done once for all layers
# and once for all tests. A compiler cache does better without this.
if(CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()

set(common_headers <algorithm> <array> <cmath> <filesystem> <functional> <map> <memory> <numeric> <optional> <set>
  <span> <string> <unordered_map> <variant> <vector> <fmt/core.h>)
set(no_code ${PROJECT_BINARY_DIR}/no_code.cpp)
file(CONFIGURE OUTPUT ${no_code} CONTENT "")

add_library(library_headers OBJECT EXCLUDE_FROM_ALL ${no_code})
target_link_libraries(library_headers PRIVATE fmt::fmt Threads::Threads)
target_precompile_headers(library_headers PRIVATE ${common_headers})

if(SPOTWELD_TESTS)
  add_executable(test_headers EXCLUDE_FROM_ALL ${no_code})
  target_link_libraries(test_headers PRIVATE spotweld_testing)
  target_precompile_headers(test_headers PRIVATE ${common_headers} <random> <gmock/gmock.h> <gtest/gtest.h>)
endif()

# `kind` is library or test.
function(spotweld_precompile target kind)
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM ${kind}_headers)
  endif()
endfunction()
