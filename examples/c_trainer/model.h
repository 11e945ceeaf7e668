// A small network that learns a function of its inputs. Its weights are one flat array.

#ifndef C_TRAINER_MODEL_H
#define C_TRAINER_MODEL_H

enum { input_count = 8, hidden_count = 250, weight_count = hidden_count * (input_count + 2) };

// Sets the same weights on every call.
void init_weights(float* weights);

// The mean squared error over `count` examples, from number `first` on.
float forward(const float* weights, int first, int count);

// Overwrites `gradients` with the gradient of that error.
void backward(const float* weights, float* gradients, int first, int count);

#endif
