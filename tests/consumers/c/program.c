// One step of ZeRO, as C99 over MPI and as C++17 alone, in a build that has only SGD in fp32.

#include <stdio.h>

#include <shardstep/shardstep.h>

#if defined(_OPENMP) || (defined(__cplusplus) && __cplusplus != 201703L)
#error "the library's own flags have reached its caller"
#endif

static int train(shardstep_ranks* ranks, shardstep_rule_kind kind) {
  float weight = 1;
  float gradient = 1;
  shardstep_rule rule = shardstep_default_rule(kind);
  rule.lr = 0.25;
  shardstep_optimizer* optimizer = NULL;
  if (shardstep_optimizer_create_flat(&weight, &gradient, 1, &rule, SHARDSTEP_FP32, 1, ranks, NULL,
                                      &optimizer) != SHARDSTEP_OK) {
    return puts(shardstep_last_error());
  }
  shardstep_optimizer_step(optimizer, NULL, NULL);
  shardstep_optimizer_destroy(optimizer);
  return printf("%.2f\n", weight);
}

int main(void) {
  shardstep_ranks* ranks = NULL;
#if defined(SHARDSTEP_C_MPI)
  MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &(int){0});
  shardstep_ranks_create_mpi(MPI_COMM_WORLD, 0, &ranks);
#else
  shardstep_ranks_create_threads(1, 0, &ranks);
#endif
  train(ranks, SHARDSTEP_SGD);
  train(ranks, SHARDSTEP_LION);
  shardstep_ranks_destroy(ranks);
#if defined(SHARDSTEP_C_MPI)
  MPI_Finalize();
#endif
  return 0;
}
