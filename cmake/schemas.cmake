# Each src/LAYER/LAYER.fbs becomes LAYER_generated.h, which only that layer sees.
find_program(FLATC flatc REQUIRED)
add_custom_target(schemas)
file(GLOB schemas CONFIGURE_DEPENDS src/*/*.fbs)
foreach(schema ${schemas})
  cmake_path(GET schema STEM layer)
  set(folder ${PROJECT_BINARY_DIR}/generated/${layer})
  add_custom_command(OUTPUT ${folder}/${layer}_generated.h
    COMMAND ${FLATC} --cpp --scoped-enums -o ${folder} ${schema} DEPENDS ${schema} VERBATIM)
  add_custom_target(${layer}_schema DEPENDS ${folder}/${layer}_generated.h)
  add_dependencies(schemas ${layer}_schema)
  add_dependencies(spotweld_${layer} ${layer}_schema)
  target_include_directories(spotweld_${layer} PRIVATE ${folder})
endforeach()
