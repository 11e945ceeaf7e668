// --model: a GPT-2 in Hugging Face's layout. This is all of it but the weights, which
// checkpoints.cpp loads and exports.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "settings.hpp"

namespace train_gpt {

/// `run` with the shape of its --model, if it has one. Throws cli::flag_error for a flag that
/// contradicts the model, and std::runtime_error for a model that this program cannot compute.
settings with_model(settings run);

/// The files of --model that a run may read.
std::vector<std::filesystem::path> model_files(const settings& run);

/// The bytes that each token of --model stands for; empty where no tokenizer file says.
std::vector<std::string> read_spellings(const settings& run);

/// Whether --export is the model.safetensors of a folder that transformers is to load.
bool exports_a_folder(const settings& run);

/// Throws if `complete_export` would replace --model's config.json, or one that is no GPT-2's.
void check_export_folder(const settings& run);

/// Puts the config and the tokenizer of --model beside the exported weights.
void complete_export(const settings& run);

}  // namespace train_gpt
