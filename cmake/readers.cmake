# The tests of all that parses bytes from outside: a quick one, and libFuzzer's.
add_library(readers STATIC tests/readers/readers.cpp)
target_include_directories(readers PUBLIC tests)
target_link_libraries(readers PUBLIC spotweld_cli spotweld_graph)
target_compile_definitions(readers PRIVATE SPOTWELD_FIXTURES="${PROJECT_SOURCE_DIR}/tests/python/saving")

add_executable(test_readers tests/readers/mutation_test.cpp)
target_link_libraries(test_readers PRIVATE readers spotweld_testing)
spotweld_precompile(test_readers test)
add_test(NAME readers COMMAND test_readers)

add_executable(fuzz_reader EXCLUDE_FROM_ALL tests/readers/fuzz.cpp)
target_link_libraries(fuzz_reader PRIVATE readers)
target_link_options(fuzz_reader PRIVATE -fsanitize=fuzzer)
