# The manual's snippets that no example has. They are compiled, by CI's `docs` stage, and not run.
add_library(doc_snippets OBJECT EXCLUDE_FROM_ALL steps.cpp zero.cpp)
target_link_libraries(doc_snippets PRIVATE shardstep::io shardstep_warnings)

if(TARGET shardstep::mpi)
  target_sources(doc_snippets PRIVATE mpi.cpp)
  target_link_libraries(doc_snippets PRIVATE shardstep::mpi)
endif()
if(TARGET shardstep_cuda_stand_in AND SHARDSTEP_NCCL_HEADERS)
  target_sources(doc_snippets PRIVATE cuda.cpp)
  target_include_directories(doc_snippets SYSTEM PRIVATE ${SHARDSTEP_NCCL_HEADERS})
  target_link_libraries(doc_snippets PRIVATE shardstep_cuda_stand_in)
endif()
