#include "model.h"

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// Each hidden unit has a weight for each input, and then these two.
enum { bias = input_count, output, unit_size };

// A number in [-1, 1) that depends only on `key`.
static float noise(uint32_t key) {
  for (int round = 0; round < 3; ++round) {
    key = (key + 1U) * 2654435761U;
    key ^= key >> 15U;
  }
  return (float)(key >> 8U) / 8388608.0F - 1.0F;
}

// Makes an example's inputs, keeps the hidden activations, and returns the prediction's error.
static float error_on(const float* weights, int example, float* inputs, float* hidden) {
  for (int i = 0; i < input_count; ++i) {
    inputs[i] = noise((uint32_t)(weight_count + example * input_count + i));
  }
  float prediction = 0;
  for (size_t h = 0; h < hidden_count; ++h) {
    const float* unit = weights + h * unit_size;
    float sum = unit[bias];
    for (int i = 0; i < input_count; ++i) {
      sum += unit[i] * inputs[i];
    }
    hidden[h] = tanhf(sum);
    prediction += unit[output] * hidden[h];
  }
  return prediction - (sinf(inputs[0] + inputs[1]) + inputs[2] - 0.5F * inputs[3]);
}

void init_weights(float* weights) {
  for (uint32_t i = 0; i < weight_count; ++i) {
    weights[i] = 0.1F * noise(i);
  }
}

float forward(const float* weights, int first, int count) {
  float inputs[input_count];
  float hidden[hidden_count];
  float sum = 0;
  for (int example = first; example < first + count; ++example) {
    const float error = error_on(weights, example, inputs, hidden);
    sum += error * error;
  }
  return sum / (float)count;
}

void backward(const float* weights, float* gradients, int first, int count) {
  float inputs[input_count];
  float hidden[hidden_count];
  memset(gradients, 0, weight_count * sizeof *gradients);
  for (int example = first; example < first + count; ++example) {
    const float d_prediction = 2 * error_on(weights, example, inputs, hidden) / (float)count;
    for (size_t h = 0; h < hidden_count; ++h) {
      float* d_unit = gradients + h * unit_size;
      const float d_sum =
          d_prediction * weights[h * unit_size + output] * (1 - hidden[h] * hidden[h]);
      for (int i = 0; i < input_count; ++i) {
        d_unit[i] += d_sum * inputs[i];
      }
      d_unit[bias] += d_sum;
      d_unit[output] += d_prediction * hidden[h];
    }
  }
}
