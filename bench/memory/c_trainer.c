// Compares the peak memory of a C trainer on its own buffers with the plan. Every MPI rank runs
// ZeRO-1 with AdamW, and rank 0 prints one row of a table, for the rank with the highest peak.
//
//   c_memory_benchmark MILLIONS_OF_WEIGHTS

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <shardstep/shardstep.h>

enum { steps = 20, unit_count = 8 };
static const double mebi = 1024 * 1024;

static void require(bool condition, const char* message) {
  if (!condition) {
    (void)fprintf(stderr, "%s\n", message);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    abort();
  }
}

static void check(shardstep_status status) {
  require(status == SHARDSTEP_OK, shardstep_last_error());
}

// A size in /proc/self/status, such as "VmRSS:" or its peak "VmHWM:".
static double status_mib(const char* key) {
  FILE* file = fopen("/proc/self/status", "r");
  require(file != NULL, "cannot read /proc/self/status");
  char line[256];
  double kib = 0;
  while (fgets(line, sizeof line, file) != NULL) {
    if (strncmp(line, key, strlen(key)) == 0) {
      kib = strtod(line + strlen(key), NULL);
    }
  }
  (void)fclose(file);
  return kib / 1024;
}

static shardstep_layout* equal_units(size_t size) {
  shardstep_layout* layout = NULL;
  check(shardstep_layout_create(&layout));
  for (int unit = 0; unit < unit_count; ++unit) {
    const char name[] = {(char)('a' + unit), '\0'};
    const shardstep_tensor_spec tensor = shardstep_default_tensor_spec(name, &size, 1);
    check(shardstep_layout_add_unit(layout, name, &tensor, 1));
  }
  return layout;
}

static void fill(float* values, size_t count, float value) {
  for (size_t i = 0; i < count; ++i) {
    values[i] = value;
  }
}

int main(int argc, char** argv) {
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &(int){0});
  const size_t count = argc == 2 ? 1000000 * strtoul(argv[1], NULL, 10) : 0;
  require(count > 0, "usage: c_memory_benchmark MILLIONS_OF_WEIGHTS");

  // All that comes after this counts, the library's code and MPI's buffers included.
  const double baseline = status_mib("VmRSS:");
  float* weights = malloc(count * sizeof *weights);
  float* gradients = malloc(count * sizeof *gradients);
  require(weights != NULL, "no memory for the weights");
  require(gradients != NULL, "no memory for the gradients");
  fill(weights, count, 0.5F);

  shardstep_ranks* ranks = NULL;
  check(shardstep_ranks_create_mpi(MPI_COMM_WORLD, 0, &ranks));
  shardstep_layout* layout = equal_units(count / unit_count);
  const shardstep_rule rule = shardstep_default_rule(SHARDSTEP_ADAMW);
  shardstep_options options = shardstep_default_options();
  options.max_grad_norm = 1;
  options.buffers = &(shardstep_buffers){weights, count, gradients, count};
  options.buffer_count = 1;
  shardstep_plan plan = shardstep_default_plan();
  check(shardstep_plan_memory(layout, &rule, 1, SHARDSTEP_FP32, 1, shardstep_rank_count(ranks),
                              SHARDSTEP_PLAN_ONE_HOST, &options, &plan));
  shardstep_optimizer* optimizer = NULL;
  check(
      shardstep_optimizer_create(layout, &rule, 1, SHARDSTEP_FP32, 1, ranks, &options, &optimizer));
  for (int step = 0; step < steps; ++step) {
    fill(gradients, count, 0.25F);
    check(shardstep_optimizer_step(optimizer, NULL, NULL));
  }

  const double own = (double)(2 * count * sizeof(float)) / mebi;
  const double planned =
      (double)(plan.host.weights + plan.host.gradients + plan.host.states + plan.host.buffers) /
      mebi;
  double peak = status_mib("VmHWM:") - baseline - own;
  MPI_Allreduce(MPI_IN_PLACE, &peak, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  if (shardstep_rank(ranks) == 0) {
    printf("| %sM | %.2f | %.2f | %.2f | %.2f%% |\n", argv[1], own, planned, peak,
           100 * (peak / planned - 1));
  }

  shardstep_optimizer_destroy(optimizer);
  shardstep_layout_destroy(layout);
  shardstep_ranks_destroy(ranks);
  free(gradients);
  free(weights);
  MPI_Finalize();
  return 0;
}
