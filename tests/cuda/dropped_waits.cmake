# Shows that the tests would notice a missing wait between streams. The script finds the waits.
set(evidence bits)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  set(evidence races)
endif()
add_test(NAME cuda_zero_test.dropped_waits
  COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/dropped_waits.sh $<TARGET_FILE:cuda_zero_test> ${evidence})
set_tests_properties(cuda_zero_test.dropped_waits PROPERTIES TIMEOUT 600)
