// before.c is a trainer with flat buffers and its own AdamW. after.c is the same trainer on ZeRO-1,
// over any number of MPI ranks that divides the batch.

#include <stdio.h>
#include <stdlib.h>

#include <shardstep/shardstep.h>

#include "model.h"

enum { steps = 200, batch = 48, held_out = 256 };
static const float peak_lr = 3e-3F;
static const float weight_decay = 0.1F;

static void die(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(EXIT_FAILURE);  // NOLINT(concurrency-mt-unsafe): only the main thread calls it
}

static float* allocate(size_t count) {
  float* array = calloc(count, sizeof *array);
  if (array == NULL) {
    die("out of memory");
  }
  return array;
}

#define CHECK(call) ((call) == SHARDSTEP_OK ? (void)0 : die(shardstep_last_error()))

int main(void) {
  float* weights = allocate(weight_count);
  float* gradients = allocate(weight_count);
  init_weights(weights);

  MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &(int){0});
  shardstep_ranks* ranks = NULL;
  CHECK(shardstep_ranks_create_mpi(MPI_COMM_WORLD, /*timeout=*/0, &ranks));
  shardstep_rule rule = shardstep_default_rule(SHARDSTEP_ADAMW);
  rule.weight_decay = weight_decay;
  shardstep_optimizer* optimizer = NULL;
  CHECK(shardstep_optimizer_create_flat(weights, gradients, weight_count, &rule, SHARDSTEP_FP32,
                                        /*stage=*/1, ranks, /*options=*/NULL, &optimizer));
  const int share = batch / shardstep_rank_count(ranks);

  for (int t = 1; t <= steps; ++t) {
    const float lr = peak_lr * (float)(steps - t + 1) / steps;
    backward(weights, gradients, held_out + t * batch + shardstep_rank(ranks) * share, share);
    CHECK(shardstep_set_lr(optimizer, lr));
    CHECK(shardstep_optimizer_step(optimizer, NULL, NULL));
    if (t % 10 == 1 && shardstep_rank(ranks) == 0) {
      printf("step %d: loss %.7f\n", t, forward(weights, 0, held_out));
    }
  }

  shardstep_optimizer_destroy(optimizer);
  shardstep_ranks_destroy(ranks);
  MPI_Finalize();
  free(gradients);
  free(weights);
  return 0;
}
