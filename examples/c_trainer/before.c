// before.c is a trainer with flat buffers and its own AdamW. after.c is the same trainer on ZeRO-1,
// over any number of MPI ranks that divides the batch.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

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

static void adamw(float* w, const float* g, float* m, float* v, float lr, int t) {
  for (int i = 0; i < weight_count; ++i) {
    m[i] = 0.9F * m[i] + 0.1F * g[i];
    v[i] = 0.999F * v[i] + 0.001F * g[i] * g[i];
    const float m_hat = m[i] / (float)(1 - pow(0.9, t));
    const float v_hat = v[i] / (float)(1 - pow(0.999, t));
    w[i] -= lr * (m_hat / (sqrtf(v_hat) + 1e-8F) + weight_decay * w[i]);
  }
}

int main(void) {
  float* weights = allocate(weight_count);
  float* gradients = allocate(weight_count);
  init_weights(weights);

  float* m = allocate(weight_count);
  float* v = allocate(weight_count);

  for (int t = 1; t <= steps; ++t) {
    const float lr = peak_lr * (float)(steps - t + 1) / steps;
    backward(weights, gradients, held_out + t * batch, batch);
    adamw(weights, gradients, m, v, lr, t);
    if (t % 10 == 1) {
      printf("step %d: loss %.7f\n", t, forward(weights, 0, held_out));
    }
  }

  free(v);
  free(m);
  free(gradients);
  free(weights);
  return 0;
}
