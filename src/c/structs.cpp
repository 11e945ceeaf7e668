// Each `pair_fields` lists a struct's fields once. It is run one way to read what the caller gave,
// and the other way to take the defaults from C++, so no default is written down here.

#include "structs.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <string>
#include <utility>

namespace shardstep::detail::c {
namespace {

static_assert(std::variant_size_v<any_kind> == std::variant_size_v<builtin_rule> + 1,
              "a built-in rule has no shardstep_rule_kind");
static_assert(SHARDSTEP_COMPACT + 1 == precision_names.size());
static_assert(SHARDSTEP_MOMENT_BYTES(moment_block::size) == sizeof(moment_block));
static_assert(SHARDSTEP_AUTOMATIC == automatic_size);

constexpr int count_of(bias_correction /*type*/) { return SHARDSTEP_CORRECT_NONE + 1; }
constexpr int count_of(muon_scaling /*type*/) { return SHARDSTEP_SCALE_SPECTRAL_UNCLAMPED + 1; }
constexpr int count_of(matrix_products /*type*/) { return SHARDSTEP_PRODUCTS_FP32 + 1; }
constexpr int count_of(tier /*type*/) { return SHARDSTEP_ON_DISK + 1; }
constexpr int count_of(reduction_method /*type*/) { return SHARDSTEP_REDUCE_NATIVE + 1; }

/// What stands in C for an empty `std::optional`.
constexpr std::size_t unset(std::size_t /*type*/) { return SHARDSTEP_AUTOMATIC; }
constexpr double unset(double /*type*/) { return SHARDSTEP_NO_EMA; }

struct to_c {
  template <class C, class Cpp>
  void operator()(std::string_view /*name*/, C& field, const Cpp& value) const {
    if constexpr (std::is_same_v<Cpp, std::optional<C>>) {
      field = value.value_or(unset(field));
    } else {
      field = static_cast<C>(value);
    }
  }
  template <class C>
  static void lacks(std::string_view /*rule*/, std::string_view /*name*/, C /*field*/) {}
};

struct from_c {
  template <class C, class Cpp>
  void operator()(std::string_view name, C field, Cpp& value) const {
    if constexpr (std::is_same_v<Cpp, std::optional<C>>) {
      value = field == unset(field) ? Cpp{} : field;
    } else if constexpr (std::is_enum_v<Cpp>) {
      value = constant_of<Cpp>(name, field, count_of(value));
    } else {
      value = static_cast<Cpp>(field);
    }
  }
  template <class C>
  static void lacks(std::string_view rule, std::string_view name, C field) {
    if (field != C{}) {
      fail(rule, " has no ", name, "; leave that at 0, or choose a rule that has it");
    }
  }
};

#define SHARDSTEP_DETAIL_PAIR(field) pair(#field, c.field, cpp.field)
#define SHARDSTEP_DETAIL_PAIR_IN(member, field) pair(#field, c.field, cpp.member.field)
#define SHARDSTEP_DETAIL_PAIR_IF_THERE(field) \
  if constexpr (requires { cpp.field; }) {    \
    SHARDSTEP_DETAIL_PAIR(field);             \
  } else {                                    \
    pair.lacks(cpp.name, #field, c.field);    \
  }

void pair_fields(shardstep_rule& c, any_kind& rule, auto pair) {
  const auto pair_with = [&](auto& cpp) {
    SHARDSTEP_DETAIL_PAIR(lr);
    SHARDSTEP_DETAIL_PAIR_IF_THERE(weight_decay)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(beta1)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(beta2)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(eps)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(lr_decay)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(momentum)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(dampening)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(nesterov)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(min_trust)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(max_trust)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(correction)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(eps_inside_sqrt)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(iterations)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(scaling)
    SHARDSTEP_DETAIL_PAIR_IF_THERE(products)
  };
  std::visit(pair_with, rule);
}

void pair_fields(shardstep_tensor_spec& c, tensor_spec& cpp, auto pair) {
  SHARDSTEP_DETAIL_PAIR(lr_factor);
  SHARDSTEP_DETAIL_PAIR(decay_factor);
  SHARDSTEP_DETAIL_PAIR(frozen);
  SHARDSTEP_DETAIL_PAIR(keep_fp32);
  SHARDSTEP_DETAIL_PAIR(group);
  SHARDSTEP_DETAIL_PAIR_IN(matrix, inputs_first);
}

void pair_fields(shardstep_context& c, step_context& cpp, auto pair) {
  SHARDSTEP_DETAIL_PAIR(step);
  SHARDSTEP_DETAIL_PAIR(grad_scale);
  SHARDSTEP_DETAIL_PAIR(seed);
  SHARDSTEP_DETAIL_PAIR(tensor_id);
  SHARDSTEP_DETAIL_PAIR(first_index);
}

void pair_fields(shardstep_loss_scaling& c, loss_scaling& cpp, auto pair) {
  SHARDSTEP_DETAIL_PAIR(dynamic);
  SHARDSTEP_DETAIL_PAIR(initial);
  SHARDSTEP_DETAIL_PAIR(window);
  SHARDSTEP_DETAIL_PAIR(hysteresis);
  SHARDSTEP_DETAIL_PAIR(consecutive_hysteresis);
  SHARDSTEP_DETAIL_PAIR(minimum);
}

void pair_fields(shardstep_step_options& c, step_options& cpp, auto pair) {
  SHARDSTEP_DETAIL_PAIR(grad_scale);
  SHARDSTEP_DETAIL_PAIR(report_norms);
}

void pair_fields(shardstep_save_options& c, save_options& cpp, auto pair) {
  SHARDSTEP_DETAIL_PAIR(keep);
  SHARDSTEP_DETAIL_PAIR(frozen_once);
  SHARDSTEP_DETAIL_PAIR(background);
}

void pair_fields(shardstep_weights_options& c, load_weights_options& cpp, auto pair) {
  SHARDSTEP_DETAIL_PAIR(allow_missing);
}

void pair_fields(shardstep_options& c, zero_options& cpp, auto pair) {
  SHARDSTEP_DETAIL_PAIR(max_grad_norm);
  SHARDSTEP_DETAIL_PAIR(max_micro_batches);
  SHARDSTEP_DETAIL_PAIR(rounding_seed);
  SHARDSTEP_DETAIL_PAIR(max_gathered_units);
  SHARDSTEP_DETAIL_PAIR(max_open_gradients);
  SHARDSTEP_DETAIL_PAIR(reduce_buffer_bytes);
  SHARDSTEP_DETAIL_PAIR(overlap);
  SHARDSTEP_DETAIL_PAIR(prefetch_bytes);
  SHARDSTEP_DETAIL_PAIR(share_memory);
  SHARDSTEP_DETAIL_PAIR(replicas);
  SHARDSTEP_DETAIL_PAIR(reduction);
  SHARDSTEP_DETAIL_PAIR(group_size);
  SHARDSTEP_DETAIL_PAIR(reduce_at_step);
  SHARDSTEP_DETAIL_PAIR(skip_unused);
  SHARDSTEP_DETAIL_PAIR(ema_decay);
  SHARDSTEP_DETAIL_PAIR(poison_released);
  SHARDSTEP_DETAIL_PAIR(snapshot_buffer);
  SHARDSTEP_DETAIL_PAIR_IN(buckets, largest_resident_unit);
  SHARDSTEP_DETAIL_PAIR_IN(buckets, resident_total);
  SHARDSTEP_DETAIL_PAIR_IN(buckets, update_wave);
  SHARDSTEP_DETAIL_PAIR_IN(offload, chunk_size);
  SHARDSTEP_DETAIL_PAIR_IN(offload, file_chunk_size);
  SHARDSTEP_DETAIL_PAIR_IN(offload, io_uring);
  SHARDSTEP_DETAIL_PAIR_IN(offload, direct_io);
  SHARDSTEP_DETAIL_PAIR_IN(offload, download_early);
  SHARDSTEP_DETAIL_PAIR_IN(budget, host_reserve);
  SHARDSTEP_DETAIL_PAIR_IN(budget, gpu_reserve);
  SHARDSTEP_DETAIL_PAIR_IN(budget, check_machine);
  pair("offload_states", c.offload_states, cpp.offload.states);
  pair("offload_weights", c.offload_weights, cpp.offload.weights);
  pair("offload_gradients", c.offload_gradients, cpp.offload.gradients);
  pair("offload_threads", c.offload_threads, cpp.offload.threads);
  pair("host_budget", c.host_budget, cpp.budget.host);
  pair("gpu_budget", c.gpu_budget, cpp.budget.gpu);
}

#undef SHARDSTEP_DETAIL_PAIR
#undef SHARDSTEP_DETAIL_PAIR_IN
#undef SHARDSTEP_DETAIL_PAIR_IF_THERE

/// The size of each struct in the first release that had it: up to the end of its last field then.
/// A struct must end without padding, or a later field could lie in what an old caller left unset.
#define SHARDSTEP_DETAIL_FIRST_SIZE(type, last) \
  template <>                                   \
  constexpr std::size_t first_size<type> = (offsetof(type, last) + sizeof(type::last))
template <class C>
constexpr std::size_t first_size = 0;
SHARDSTEP_DETAIL_FIRST_SIZE(shardstep_rule, max_trust);
SHARDSTEP_DETAIL_FIRST_SIZE(shardstep_tensor_spec, group);
SHARDSTEP_DETAIL_FIRST_SIZE(shardstep_context, first_index);
SHARDSTEP_DETAIL_FIRST_SIZE(shardstep_loss_scaling, minimum);
SHARDSTEP_DETAIL_FIRST_SIZE(shardstep_options, gpu_reserve);
SHARDSTEP_DETAIL_FIRST_SIZE(shardstep_step_options, grad_scale);
SHARDSTEP_DETAIL_FIRST_SIZE(shardstep_save_options, metadata_count);
SHARDSTEP_DETAIL_FIRST_SIZE(shardstep_weights_options, user);
SHARDSTEP_DETAIL_FIRST_SIZE(shardstep_plan, shared);
#undef SHARDSTEP_DETAIL_FIRST_SIZE

template <class C>
std::size_t checked_size(std::string_view name, const C* given) {
  const std::size_t size = non_null(name, given)->struct_size;
  if (size < first_size<C> || size > sizeof(C)) {
    fail("the struct_size of ", name, " is ", size, ", where this library's is ", sizeof(C),
         "; initialise it as shardstep.h says, and use a library as new as that header");
  }
  return size;
}

/// A C initialiser leaves 0 in any field that it does not name.
void require_grad_scale(double grad_scale, const char* defaults) {
  if (grad_scale == 0) {
    fail("grad_scale is 0, which would erase every gradient; start from ", defaults);
  }
}

template <class C, class Cpp>
C defaults_of(Cpp cpp) {
  C c{};
  pair_fields(c, cpp, to_c{});
  return c;
}

/// Writes as much of `whole` as the caller's version of the struct has.
template <class C>
void write_struct(C whole, C* result, std::size_t size) {
  whole.struct_size = size;
  if (result != nullptr) {
    std::memcpy(result, &whole, std::min(size, sizeof whole));
  }
}

/// Sets the paired fields of `cpp`, and returns all of the caller's. Those that are newer than the
/// caller keep their defaults.
template <class C, class Cpp>
C read_struct(std::string_view name, const C* given, Cpp& cpp) {
  const std::size_t size = checked_size(name, given);
  C whole = defaults_of<C>(cpp);
  std::memcpy(&whole, given, size);
  pair_fields(whole, cpp, from_c{});
  return whole;
}

/// The caller's array has the stride of the caller's version of the struct.
template <class C, class Read>
auto read_array(std::string_view name, const C* given, std::size_t count, Read read) {
  std::vector<decltype(read(given))> all;
  const std::size_t stride =
      array_of<const C>(name, given, count).empty() ? 0 : checked_size(name, given);
  all.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    all.push_back(
        read(reinterpret_cast<const C*>(reinterpret_cast<const std::byte*>(given) + (i * stride))));
  }
  return all;
}

constexpr auto default_rules = []<class... Rules>(std::variant<Rules...> /*type*/) {
  return std::array{any_kind{Rules{}}...};
}(any_kind{});

std::vector<std::size_t> sizes_from(const std::string& name, const std::size_t* sizes,
                                    std::size_t count) {
  const auto checked = array_of<const std::size_t>(name, sizes, count);
  return {checked.begin(), checked.end()};
}

}  // namespace

precision_id precision_from(shardstep_precision precision) {
  return constant_of<precision_id>("the precision", precision, SHARDSTEP_COMPACT + 1);
}

format format_from(std::string_view name, shardstep_element element) {
  return constant_of<format>(name, element, SHARDSTEP_FP16 + 1);
}

any_kind row_rule_from(const shardstep_rule* rule) {
  checked_size("the rule", rule);
  any_kind cpp = default_rules[constant_of("the rule's kind", rule->kind, default_rules.size())];
  read_struct("the rule", rule, cpp);
  return cpp;
}

builtin_rule rule_from(const shardstep_rule* rule) {
  const auto dense = []<class Rule>(const Rule& read) -> builtin_rule {
    if constexpr (std::is_same_v<Rule, sparse_adam>) {
      fail("sparse_adam is only for shardstep_step_rows; for a dense gradient use adam");
    } else {
      return read;
    }
  };
  return std::visit(dense, row_rule_from(rule));
}

std::vector<builtin_rule> groups_from(const shardstep_rule* rules, std::size_t count) {
  if (count == 0) {
    fail("rule_count is 0; give a rule for each group");
  }
  return read_array("the rule", rules, count, rule_from);
}

step_context context_from(const shardstep_context* context) {
  step_context cpp;
  read_struct("the context", context, cpp);
  require_grad_scale(cpp.grad_scale, "shardstep_default_context");
  return cpp;
}

tensor_spec tensor_from(const shardstep_tensor_spec* tensor) {
  tensor_spec cpp;
  const shardstep_tensor_spec given = read_struct("the tensor spec", tensor, cpp);
  cpp.name = non_null("a tensor's name", given.name);
  cpp.shape = sizes_from(concat("the shape of '", cpp.name, "'"), given.shape, given.dimensions);
  cpp.matrix.splits =
      sizes_from(concat("the list of splits of '", cpp.name, "'"), given.splits, given.split_count);
  return cpp;
}

std::vector<tensor_spec> tensors_from(const shardstep_tensor_spec* tensors, std::size_t count) {
  return read_array("the tensor spec", tensors, count, tensor_from);
}

/// The engine checks the addresses, since it can name their tensors and tell the other ranks.
caller_buffers buffers_from(std::span<const shardstep_buffers> buffers, precision_id precision) {
  const storage_formats formats = std::visit(
      []<class Precision>(Precision /*policy*/) { return storage_formats::of<Precision>(0); },
      policy_of(precision));
  const auto lent = [](format type, void* data, std::size_t count) {
    if (count > most_elements) {
      fail("a buffer's length is ", count, "; check that it was not negative");
    }
    return any_span{type, {static_cast<std::byte*>(data), count * any_span{type, {}}.width()}};
  };
  std::vector<lent_pair> arrays;
  for (const shardstep_buffers& each : buffers) {
    arrays.push_back({lent(formats.working, each.weights, each.weight_count),
                      lent(formats.gradient, each.gradients, each.gradient_count)});
  }
  return {std::move(arrays), buffers.size() == 1};
}

job_options options_from(const shardstep_options* options, precision_id precision) {
  zero_options cpp;
  const shardstep_options given =
      options != nullptr ? read_struct("the options", options, cpp) : shardstep_options{};
  if (given.loss_scale != nullptr) {
    read_struct("loss_scale", given.loss_scale, cpp.loss_scale.emplace());
  }
  if (given.offload_folder != nullptr) {
    cpp.offload.folder = given.offload_folder;
  }
  if (given.buffer_count > 0) {
    cpp.buffers = buffers_from(
        array_of<const shardstep_buffers>("buffers", given.buffers, given.buffer_count), precision);
  } else if (given.buffers != nullptr) {
    fail("buffers is set, but buffer_count is 0; give 1 for flat arrays, or the count of tensors");
  }
  return {std::move(cpp), given.device != nullptr ? given.device : shardstep_cpu()};
}

step_options step_options_from(const shardstep_step_options* options) {
  step_options cpp;
  if (options != nullptr) {
    read_struct("the step options", options, cpp);
    require_grad_scale(cpp.grad_scale, "shardstep_default_step_options");
  }
  return cpp;
}

save_options save_options_from(const shardstep_save_options* options) {
  save_options cpp;
  const shardstep_save_options given =
      options != nullptr ? read_struct("the save options", options, cpp) : shardstep_save_options{};
  for (const auto& entry :
       array_of<const shardstep_entry>("metadata", given.metadata, given.metadata_count)) {
    const char* key = non_null("a key of the metadata", entry.key);
    const char* value = non_null(concat("the value of '", key, "'"), entry.value);
    if (!cpp.metadata.emplace(key, value).second) {
      fail("the metadata has the key '", key, "' twice; give each once");
    }
  }
  return cpp;
}

weights_options weights_options_from(const shardstep_weights_options* options) {
  load_weights_options cpp;
  const shardstep_weights_options given = options != nullptr
                                              ? read_struct("the weights options", options, cpp)
                                              : shardstep_weights_options{};
  if (given.name_in_file != nullptr) {
    cpp.name_in_file = [given](const std::string& name) {
      const char* renamed = given.name_in_file(given.user, name.c_str());
      if (renamed == nullptr) {
        fail<error>("name_in_file returned NULL for '", name, "'");
      }
      return std::string{renamed};
    };
  }
  const auto filter_from = [&](shardstep_filter chooses) -> tensor_filter {
    if (chooses == nullptr) {
      return {};
    }
    return [=](const tensor_spec& tensor) { return chooses(given.user, tensor.name.c_str()); };
  };
  cpp.may_be_missing = filter_from(given.may_be_missing);
  cpp.may_gain_rows = filter_from(given.may_gain_rows);
  return {cpp, {cpp.name_in_file, filter_from(given.include), given.max_file_bytes}};
}

void write_plan(const memory_plan& plan, shardstep_plan* result) {
  const auto use = [](memory_use of) {
    return shardstep_memory_use{of.weights, of.gradients, of.states, of.buffers};
  };
  write_struct({0, use(plan.device), use(plan.host), use(plan.pinned), use(plan.disk), plan.shared},
               result, checked_size("the plan", result));
}

extern "C" {

void shardstep_init_rule(shardstep_rule* rule, size_t size, shardstep_rule_kind kind) {
  const auto index = static_cast<std::size_t>(kind);
  shardstep_rule whole = index < default_rules.size()
                             ? defaults_of<shardstep_rule>(default_rules[index])
                             : shardstep_rule{};
  whole.kind = kind;
  write_struct(whole, rule, size);
}

void shardstep_init_tensor_spec(shardstep_tensor_spec* tensor, size_t size) {
  write_struct(defaults_of<shardstep_tensor_spec>(tensor_spec{}), tensor, size);
}

void shardstep_init_context(shardstep_context* context, size_t size) {
  write_struct(defaults_of<shardstep_context>(step_context{}), context, size);
}

void shardstep_init_loss_scaling(shardstep_loss_scaling* scaling, size_t size) {
  write_struct(defaults_of<shardstep_loss_scaling>(loss_scaling{}), scaling, size);
}

void shardstep_init_options(shardstep_options* options, size_t size) {
  write_struct(defaults_of<shardstep_options>(zero_options{}), options, size);
}

void shardstep_init_step_options(shardstep_step_options* options, size_t size) {
  write_struct(defaults_of<shardstep_step_options>(step_options{}), options, size);
}

void shardstep_init_save_options(shardstep_save_options* options, size_t size) {
  write_struct(defaults_of<shardstep_save_options>(save_options{}), options, size);
}

void shardstep_init_weights_options(shardstep_weights_options* options, size_t size) {
  write_struct(defaults_of<shardstep_weights_options>(load_weights_options{}), options, size);
}

void shardstep_init_plan(shardstep_plan* plan, size_t size) {
  write_struct(shardstep_plan{}, plan, size);
}
}

}  // namespace shardstep::detail::c
