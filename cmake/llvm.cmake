# LLVM is linked statically, and only src/cpu/llvm sees its headers.
find_program(LLVM_CONFIG NAMES llvm-config-19 llvm-config-20 llvm-config-21 llvm-config REQUIRED)
function(llvm_query variable)
  execute_process(COMMAND ${LLVM_CONFIG} --link-static ${ARGN} OUTPUT_VARIABLE answer COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(answer UNIX_COMMAND "${answer}")
  set(${variable} ${answer} PARENT_SCOPE)
endfunction()

llvm_query(llvm_version --version)
if(llvm_version VERSION_LESS 19)
  message(FATAL_ERROR "Spotweld needs LLVM 19 or later, but ${LLVM_CONFIG} is ${llvm_version}")
endif()
llvm_query(llvm_headers --includedir)
llvm_query(llvm_libraries --libfiles x86codegen scalaropts transformutils bitwriter)
target_include_directories(spotweld_cpu SYSTEM PRIVATE ${llvm_headers})
target_link_libraries(spotweld_cpu PRIVATE ${llvm_libraries} z zstd ${CMAKE_DL_LIBS})

include(cmake/check_math.cmake)
