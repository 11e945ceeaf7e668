#include "report.hpp"

#include <algorithm>
#include <array>
#include <iomanip>
#include <ostream>
#include <string_view>
#include <utility>

namespace plan {
namespace {

using ss::detail::concat;

constexpr std::array tiers{
    std::pair{"device", &ss::memory_plan::device}, std::pair{"host", &ss::memory_plan::host},
    std::pair{"pinned", &ss::memory_plan::pinned}, std::pair{"disk", &ss::memory_plan::disk}};

std::array<std::pair<const char*, std::size_t>, 5> purposes_of(ss::memory_use use) {
  return {{{"weights", use.weights},
           {"gradients", use.gradients},
           {"states", use.states},
           {"buffers", use.buffers},
           {"total", use.total()}}};
}

std::size_t needed_under(const ss::memory_limit& limit, const answer& found) {
  return found.memory
             ? ss::detail::bytes_needed(limit, *found.memory, found.asked.job, found.asked.where)
             : 0;
}

std::size_t shared_by_all(const scenario& asked, const ss::memory_plan& memory) {
  return ss::detail::saturating_product(memory.shared, static_cast<std::size_t>(asked.job.ranks));
}

void print_cell(std::ostream& out, std::string_view text) { out << std::setw(12) << text; }
void print_cell(std::ostream& out, std::size_t bytes) {
  print_cell(out, bytes == 0 ? "-" : ss::format_bytes(bytes));
}

void print_plan(std::ostream& out, const scenario& asked, const ss::memory_plan& memory) {
  out << "\njob        " << asked.model.parameters() << " parameters in units of up to "
      << asked.largest_unit << "\n           ZeRO stage " << asked.job.stage.number() << " in "
      << ss::name_of(asked.precision) << " on " << (asked.job.on_gpu ? "cuda" : "cpu") << ": ranks "
      << asked.job.ranks << ", on each host " << asked.ranks_per_host << ", replicas "
      << asked.job.options.replicas << "\n\n";
  print_cell(out, "each rank");
  for (const auto& [purpose, bytes] : purposes_of({})) {
    print_cell(out, purpose);
  }
  for (const auto& [tier, member] : tiers) {
    if ((memory.*member).total() > 0) {
      print_cell(out << '\n', tier);
      for (const auto& [purpose, bytes] : purposes_of(memory.*member)) {
        print_cell(out, bytes);
      }
    }
  }
  out << '\n';
  if (memory.shared > 0) {
    out << "\nThe ranks share " << ss::format_bytes(shared_by_all(asked, memory))
        << " of their total. MPI processes need that much in /dev/shm;\n"
           "without it they copy, as --no-shared-memory plans.\n";
  }
}

std::string json_string(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string escaped = "\"";
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < 0x20 || letter == '"' || letter == '\\') {
      escaped.append("\\u00").append(1, digits[byte / 16]).append(1, digits[byte % 16]);
    } else {
      escaped += letter;
    }
  }
  return escaped + '"';
}

/// The items' texts, between two brackets.
template <class Items, class TextOf>
std::string json_list(std::string_view brackets, const Items& items, TextOf text_of) {
  std::string list;
  for (const auto& item : items) {
    list += concat(list.empty() ? "" : ", ", text_of(item));
  }
  return brackets.front() + list + brackets.back();
}

std::string json_plan(const ss::memory_plan& memory) {
  return json_list("{}", tiers, [&](const auto& tier) {
    return concat(json_string(tier.first), ": ",
                  json_list("{}", purposes_of(memory.*tier.second), [](const auto& purpose) {
                    return concat(json_string(purpose.first), ": ", purpose.second);
                  }));
  });
}

}  // namespace

void print_table(std::ostream& out, const answer& found) {
  out << "here       isa " << found.isa << ", threads per rank " << found.threads_per_rank
      << ", shared memory " << ss::format_bytes(found.shared_memory)
      << "\n           CUDA: " << found.gpus.cuda << "; NCCL: " << found.gpus.nccl << '\n';
  for (const gpu& each : found.gpus.gpus) {
    out << "           " << each.name << ", " << ss::format_bytes(each.free_bytes) << " free\n";
  }
  for (const std::string& note : found.asked.notes) {
    out << "note       " << note << '\n';
  }
  if (found.memory) {
    print_plan(out, found.asked, *found.memory);
  }
  print_cell(out << '\n', "needed");
  print_cell(out, "available");
  out << "  limit\n";
  for (const ss::memory_limit& limit : found.asked.where.limits) {
    print_cell(out, needed_under(limit, found));
    print_cell(out, ss::format_bytes(limit.available));
    out << "  " << limit.source << '\n';
  }
  if (found.memory) {
    out << '\n' << (found.problem ? "T" + found.problem->substr(1) : "The job fits") << ".\n";
    const auto& limits = found.asked.where.limits;
    if (found.memory->disk.total() > 0 &&
        std::ranges::find(limits, ss::resource::disk, &ss::memory_limit::kind) == limits.end()) {
      out << "The disk was not checked; give --disk.\n";
    }
  }
}

void print_json(std::ostream& out, const answer& found) {
  const scenario& asked = found.asked;
  const auto field = [&](std::string_view key, const auto& value) {
    out << ",\n  " << json_string(key) << ": " << value;
  };
  out << "{\n  \"isa\": " << json_string(found.isa);
  field("threads", found.threads_per_rank);
  field("shared_memory_bytes", found.shared_memory);
  field("cuda", json_string(found.gpus.cuda));
  field("nccl", json_string(found.gpus.nccl));
  field("gpus", json_list("[]", found.gpus.gpus, [](const gpu& each) {
          return concat(R"({"name": )", json_string(each.name), R"(, "free_bytes": )",
                        each.free_bytes, "}");
        }));
  field("limits", json_list("[]", asked.where.limits, [&](const ss::memory_limit& limit) {
          return concat(R"({"source": )", json_string(limit.source), R"(, "available_bytes": )",
                        limit.available, R"(, "needed_bytes": )", needed_under(limit, found), "}");
        }));
  field("notes", json_list("[]", asked.notes, json_string));
  if (found.memory) {
    field("parameters", asked.model.parameters());
    field("largest_unit", asked.largest_unit);
    field("stage", asked.job.stage.number());
    field("precision", json_string(ss::name_of(asked.precision)));
    field("micro_batches", asked.job.options.max_micro_batches);
    field("device", json_string(asked.job.on_gpu ? "cuda" : "cpu"));
    field("ranks", asked.job.ranks);
    field("replicas", asked.job.options.replicas);
    field("ranks_per_host", asked.ranks_per_host);
    field("model_state_bytes", found.memory->model_state_bytes());
    field("planned_bytes", found.memory->in_memory().total());
    field("shared_bytes", shared_by_all(asked, *found.memory));
    field("tiers", json_plan(*found.memory));
    field("fits", found.problem ? "false" : "true");
    field("problem", found.problem ? json_string(*found.problem) : "null");
  }
  out << "\n}\n";
}

}  // namespace plan
