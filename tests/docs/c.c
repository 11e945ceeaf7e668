// The snippets of docs/c.md that the example lacks. It exits with 0 if they do what the page says.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <shardstep/shardstep.h>

enum { width = 8, size = width * width };

static void check(shardstep_status status) {
  if (status != SHARDSTEP_OK) {
    (void)fprintf(stderr, "%s\n", shardstep_last_error());
    abort();
  }
}

static float one_step(void) {
  float w[size] = {0};
  float m[size] = {0};
  float v[size] = {0};
  const float g[size] = {2};
  int64_t t = 0;

  const shardstep_rule rule = shardstep_default_rule(SHARDSTEP_ADAMW);
  const shardstep_arrays arrays = {.size = size, .weights = w, .gradient = g, .states = {m, v}};
  double norm = 0;
  check(shardstep_grad_norm(shardstep_cpu(), SHARDSTEP_FLOAT, g, size, &norm));
  if (isfinite(norm)) {
    shardstep_context context = shardstep_default_context(++t);
    context.grad_scale = shardstep_clip_factor(norm, 1.0);
    check(shardstep_step(shardstep_cpu(), &rule, &context, SHARDSTEP_FP32, &arrays));
  }
  return w[0];
}

static int fill(void* user, size_t tensor, size_t first, float* values, size_t count) {
  (void)user, (void)tensor, (void)first;
  for (size_t i = 0; i < count; ++i) {
    values[i] = 1;
  }
  return 0;
}

static void backward(const void* const* weights, void* const* gradients) {
  *(float*)gradients[1] = *(const float*)weights[1];
}

static float sharded_step(shardstep_ranks* ranks) {
  const size_t shape[] = {width, width};
  shardstep_tensor_spec tensors[] = {shardstep_default_tensor_spec("block.weight", shape, 2),
                                     shardstep_default_tensor_spec("block.bias", shape, 1)};
  tensors[1].decay_factor = 0;
  shardstep_layout* layout = NULL;
  check(shardstep_layout_create(&layout));
  check(shardstep_layout_add_unit(layout, "block", tensors, 2));

  const shardstep_rule rule = shardstep_default_rule(SHARDSTEP_ADAMW);
  shardstep_options options = shardstep_default_options();
  options.max_grad_norm = 1.0;
  shardstep_optimizer* optimizer = NULL;
  check(
      shardstep_optimizer_create(layout, &rule, 1, SHARDSTEP_FP32, 3, ranks, &options, &optimizer));
  shardstep_layout_destroy(layout);
  check(shardstep_initialize(optimizer, fill, NULL));

  const size_t unit = 0;
  const void* weights[2];
  void* gradients[2];
  check(shardstep_gather(optimizer, unit, weights, 2));
  check(shardstep_open_gradients(optimizer, unit, /*zeroed=*/true, gradients, 2));
  backward(weights, gradients);
  check(shardstep_reduce(optimizer, unit));
  check(shardstep_release(optimizer, unit));

  check(shardstep_optimizer_step(optimizer, NULL, NULL));

  float bias = 0;
  check(shardstep_read(optimizer, 1, 0, &bias, 1));
  shardstep_optimizer_destroy(optimizer);
  return bias;
}

// AdamW's first step moves a weight by its rate.
int main(void) {
  shardstep_ranks* ranks = NULL;
  check(shardstep_ranks_create_threads(1, 0, &ranks));
  const double error = fabs(one_step() + 1e-3) + fabs(sharded_step(ranks) - 0.999);
  shardstep_ranks_destroy(ranks);
  return error < 1e-6 ? EXIT_SUCCESS : EXIT_FAILURE;
}
