# It stands between the library and these calls.
add_library(shardstep_test_disk OBJECT faulty_disk.cpp)
target_include_directories(shardstep_test_disk PUBLIC ..)
target_link_libraries(shardstep_test_disk PRIVATE shardstep::shardstep shardstep_warnings)
target_link_options(shardstep_test_disk
  INTERFACE LINKER:--wrap=pread,--wrap=pwrite,--wrap=fallocate,--wrap=fdatasync,--wrap=open)

shardstep_add_test(offload_test SOURCES budget_test.cpp files_test.cpp plan_test.cpp
  LIBRARIES shardstep_test_zero shardstep_test_disk)
