// The model's only use of Eigen, and its only file that TRAIN_GPT_AVX2 compiles with -m flags.
#include "model/gpt_definition.hpp"

template class train_gpt::gpt<float>;
