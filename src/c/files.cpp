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

tensor_renamer renamer_from(shardstep_rename name_in_file, void* user) {
  if (name_in_file == nullptr) {
    return {};
  }
  return [=](const std::string& name) {
    const char* renamed = name_in_file(user, name.c_str());
    if (renamed == nullptr) {
      fail<error>("name_in_file returned NULL for '", name, "'");
    }
    return std::string{renamed};
  };
}

}  // namespace

extern "C" {

shardstep_status shardstep_save_checkpoint(shardstep_optimizer* optimizer, const char* folder,
                                           size_t keep, const shardstep_entry* metadata,
                                           size_t metadata_count, const char** path) {
  return guarded([&] {
    save_options options{.keep = keep};
    for (const auto& entry :
         array_of<const shardstep_entry>("metadata", metadata, metadata_count)) {
      const char* key = non_null("a key of the metadata", entry.key);
      const char* value = non_null(concat("the value of '", key, "'"), entry.value);
      if (!options.metadata.emplace(key, value).second) {
        fail("the metadata has the key '", key, "' twice; give each once");
      }
    }
    const auto saved = save_from(engine_in(optimizer), non_null("the folder", folder), options);
    optimizer->kept.saved_path = saved.string();
    give(path, optimizer->kept.saved_path.c_str());
  });
}

shardstep_status shardstep_load_checkpoint(shardstep_optimizer* optimizer, const char* path,
                                           const shardstep_checkpoint** loaded) {
  return guarded([&] {
    loaded_checkpoint found = load_into(engine_in(optimizer), non_null("the path", path));
    give(loaded, keep_checkpoint(optimizer->kept, std::move(found)));
  });
}

shardstep_status shardstep_load_latest_checkpoint(shardstep_optimizer* optimizer,
                                                  const char* folder,
                                                  const shardstep_checkpoint** loaded) {
  return guarded([&] {
    auto found = load_latest_into(engine_in(optimizer), non_null("the folder", folder));
    give(loaded, found ? keep_checkpoint(optimizer->kept, std::move(*found)) : nullptr);
  });
}

shardstep_status shardstep_load_weights(shardstep_optimizer* optimizer, const char* path,
                                        bool allow_missing, shardstep_rename name_in_file,
                                        void* user, const shardstep_loaded_weights** loaded) {
  return guarded([&] {
    loaded_weights found = load_weights_into(engine_in(optimizer), non_null("the path", path),
                                             {renamer_from(name_in_file, user), allow_missing});
    give(loaded, keep_weights(optimizer->kept, std::move(found)));
  });
}

shardstep_status shardstep_export_weights(shardstep_optimizer* optimizer, const char* file,
                                          shardstep_element element, shardstep_rename name_in_file,
                                          void* user) {
  return guarded([&] {
    export_from(engine_in(optimizer), non_null("the file", file), format_from("element", element),
                {renamer_from(name_in_file, user)});
  });
}
}
}  // namespace shardstep::detail::c
