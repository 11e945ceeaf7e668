# The project's own programs that use libtorch. Parsing its headers is most of the cost of each, so
# they share one precompiled copy, and therefore one level of optimisation.

set(SHARDSTEP_TORCH_OPTIMIZATION -O0 CACHE STRING "For the project's own libtorch programs")

# Our header is first, to show that it compiles alone.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/libtorch_headers.cpp CONTENT "")
add_library(shardstep_torch_headers OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/libtorch_headers.cpp)
target_link_libraries(shardstep_torch_headers PRIVATE shardstep::torch shardstep_kernels shardstep_warnings)
target_compile_options(shardstep_torch_headers PRIVATE ${SHARDSTEP_TORCH_OPTIMIZATION})
target_precompile_headers(shardstep_torch_headers PRIVATE <shardstep/interop/libtorch.hpp> <torch/torch.h>)

function(shardstep_use_libtorch target)
  target_link_libraries(${target} PRIVATE shardstep::torch shardstep_kernels shardstep_warnings)
  target_compile_options(${target} PRIVATE ${SHARDSTEP_TORCH_OPTIMIZATION})
  target_precompile_headers(${target} REUSE_FROM shardstep_torch_headers)
endfunction()
