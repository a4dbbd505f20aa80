# Eigen is only headers, and only one file includes them.
find_path(EIGEN_INCLUDE_DIR Eigen/Core PATH_SUFFIXES eigen3 REQUIRED)
target_include_directories(spotweld_linalg SYSTEM PRIVATE ${EIGEN_INCLUDE_DIR})
set_source_files_properties(src/linalg/eigen.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(spotweld_linalg PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
target_compile_options(spotweld_linalg PRIVATE -ffp-contract=on -fno-math-errno)
# Every x86 plan needs these. So that a processor without them gets as far as that error, this layer must share no
# inline function with the others.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(spotweld_linalg PRIVATE -mavx2 -mfma)
endif()
