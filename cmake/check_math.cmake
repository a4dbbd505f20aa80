# The exhaustive check of the math functions. It takes minutes, so it is built and run only on request.
if(SPOTWELD_TESTS)
  add_executable(check_math EXCLUDE_FROM_ALL tools/check_math.cpp)
  target_include_directories(check_math PRIVATE tests)
  target_compile_options(check_math PRIVATE -O3 -march=x86-64-v3)
  target_link_libraries(check_math PRIVATE spotweld_cpu)
endif()
