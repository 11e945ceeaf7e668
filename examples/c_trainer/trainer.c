/* A C99 trainer: fits weights to a target with AdamW and gradient clipping. */

#include <stdio.h>

#include "steps.h"

enum { size = 100000 };
static float w[size], g[size], m[size], v[size];

int main(void) {
  const struct steps_adamw_rule rule = {.lr = 1e-2, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};
  for (int64_t t = 1; t <= 400; ++t) {
    for (size_t i = 0; i < size; ++i) { /* your backward pass */
      g[i] = w[i] - 0.5F;
    }
    double norm = 0;
    if (steps_grad_norm(size, g, &norm) != STEPS_OK ||
        steps_adamw(rule, t, norm > 1 ? 1 / norm : 1, size, w, g, m, v) != STEPS_OK) {
      fprintf(stderr, "%s\n", steps_last_error());
      return 1;
    }
  }
  printf("reached %.3f\n", w[0]);
  return 0;
}
