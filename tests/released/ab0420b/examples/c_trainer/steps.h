/* shardstep's steps for C99 and for C++ before 20. Copy this and steps.cpp, and add what you need.
 */

#ifndef C_TRAINER_STEPS_H
#define C_TRAINER_STEPS_H

/* NOLINTBEGIN(modernize-deprecated-headers, performance-enum-size): this is C too */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* After any but STEPS_OK, no buffer has changed and steps_last_error() says why. */
enum steps_status { STEPS_OK, STEPS_BAD_ARGUMENT, STEPS_UNAVAILABLE, STEPS_FAILED };

struct steps_adamw_rule {
  double lr, beta1, beta2, eps, weight_decay;
};

/* Update number `step`, from 1, of `size` weights. `m` and `v` start at zero. */
enum steps_status steps_adamw(struct steps_adamw_rule rule, int64_t step, double grad_scale,
                              size_t size, float* weights, const float* gradient, float* m,
                              float* v);

/* The L2 norm of `size` elements. It is not finite if one of them is not. */
enum steps_status steps_grad_norm(size_t size, const float* gradient, double* norm);

/* The message of this thread's last failure, valid until its next one. */
const char* steps_last_error(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-deprecated-headers, performance-enum-size) */

#endif
