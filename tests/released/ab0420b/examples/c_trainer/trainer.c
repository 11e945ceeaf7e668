/* A C99 trainer: fits weights to a target with AdamW and gradient clipping. */

#include <math.h>
#include <stdio.h>

#include "steps.h"

enum { size = 100000 };
static float w[size], g[size], m[size], v[size];

int main(void) {
  const struct steps_adamw_rule rule = {.lr = 1e-2, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};
  int64_t t = 0;
  for (int batch = 0; batch < 400; ++batch) {
    for (size_t i = 0; i < size; ++i) { /* your backward pass */
      g[i] = w[i] - 0.5F;
    }
    double norm = 0;
    enum steps_status status = steps_grad_norm(size, g, &norm);
    if (status == STEPS_OK && isfinite(norm)) { /* or the NaN would reach the weights */
      status = steps_adamw(rule, ++t, norm > 1 ? 1 / norm : 1, size, w, g, m, v);
    }
    if (status != STEPS_OK) {
      fprintf(stderr, "%s\n", steps_last_error());
      return 1;
    }
  }
  printf("reached %.3f\n", w[0]);
  return 0;
}
