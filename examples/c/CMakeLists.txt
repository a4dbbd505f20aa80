cmake_minimum_required(VERSION 3.22)
project(examples LANGUAGES C)

find_package(spotweld REQUIRED)
find_package(Threads REQUIRED)
add_executable(embed embed.c)
target_link_libraries(embed PRIVATE spotweld::runtime Threads::Threads)
add_executable(continue continue.c)
target_link_libraries(continue PRIVATE spotweld::runtime)
