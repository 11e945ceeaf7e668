// Checkpoints, and weights from and to safetensors files.

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "handles.hpp"

namespace shardstep::detail::c {
namespace {

std::vector<const char*> c_strings(const std::vector<std::string>& texts) {
  std::vector<const char*> all(texts.size());
  std::ranges::transform(texts, all.begin(), [](const std::string& text) { return text.c_str(); });
  return all;
}

const shardstep_checkpoint* keep_checkpoint(kept_results& kept, loaded_checkpoint loaded) {
  kept.checkpoint = std::move(loaded);
  kept.warnings = c_strings(kept.checkpoint.warnings);
  kept.metadata.clear();
  for (const auto& [key, value] : kept.checkpoint.metadata) {
    kept.metadata.push_back({key.c_str(), value.c_str()});
  }
  kept.shown_checkpoint = {kept.checkpoint.path.c_str(), kept.checkpoint.step,
                           kept.metadata.data(),         kept.metadata.size(),
                           kept.warnings.data(),         kept.warnings.size()};
  return &kept.shown_checkpoint;
}

const shardstep_loaded_weights* keep_weights(kept_results& kept, loaded_weights loaded) {
  kept.weights = std::move(loaded);
  kept.missing = c_strings(kept.weights.missing);
  kept.unused = c_strings(kept.weights.unused);
  kept.shown_weights = {kept.missing.data(), kept.missing.size(), kept.unused.data(),
                        kept.unused.size()};
  return &kept.shown_weights;
}

}  // namespace

extern "C" {

shardstep_status shardstep_save_checkpoint(shardstep_optimizer* optimizer, const char* folder,
                                           const shardstep_save_options* options,
                                           const char** path) {
  return guarded([&] {
    const auto saved =
        save_from(engine_in(optimizer), non_null("the folder", folder), save_options_from(options));
    optimizer->kept.saved_path = saved.string();
    give(path, optimizer->kept.saved_path.c_str());
  });
}

shardstep_status shardstep_finish_saving(shardstep_optimizer* optimizer) {
  return guarded([&] { finish_saving_from(engine_in(optimizer)); });
}

shardstep_status shardstep_load_checkpoint(shardstep_optimizer* optimizer, const char* path,
                                           const shardstep_checkpoint** loaded) {
  return guarded([&] {
    loaded_checkpoint found = load_into(engine_in(optimizer), non_null("the path", path), {});
    give(loaded, keep_checkpoint(optimizer->kept, std::move(found)));
  });
}

shardstep_status shardstep_load_latest_checkpoint(shardstep_optimizer* optimizer,
                                                  const char* folder,
                                                  const shardstep_checkpoint** loaded) {
  return guarded([&] {
    auto found = load_latest_into(engine_in(optimizer), non_null("the folder", folder), {});
    give(loaded, found ? keep_checkpoint(optimizer->kept, std::move(*found)) : nullptr);
  });
}

shardstep_status shardstep_load_weights(shardstep_optimizer* optimizer, const char* path,
                                        const shardstep_weights_options* options,
                                        const shardstep_loaded_weights** loaded) {
  return guarded([&] {
    loaded_weights found = load_weights_into(engine_in(optimizer), non_null("the path", path),
                                             weights_options_from(options).to_load);
    give(loaded, keep_weights(optimizer->kept, std::move(found)));
  });
}

shardstep_status shardstep_export_weights(shardstep_optimizer* optimizer, const char* file,
                                          shardstep_element element,
                                          const shardstep_weights_options* options) {
  return guarded([&] {
    export_from(engine_in(optimizer), non_null("the file", file), format_from("element", element),
                weights_options_from(options).to_export);
  });
}
}
}  // namespace shardstep::detail::c
