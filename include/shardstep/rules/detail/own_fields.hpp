#pragma once

// The fields of a user's rule that are not standard hyperparameters, as text, so that a resume can
// say which of them has changed. C++20 cannot list a struct's fields. But an aggregate can be built
// from objects that convert to anything, and each conversion learns the type of one field.

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/text.hpp>
#include <shardstep/rules/rule.hpp>

namespace shardstep::detail {

template <class T>
using bytes_of = std::array<unsigned char, sizeof(T)>;

/// Whether a byte of `T` is known to belong to a field: padding has no value at compile time.
template <class T, std::size_t Byte>
concept holds_a_value = requires {
  typename std::integral_constant<unsigned char, std::bit_cast<bytes_of<T>>(T{})[Byte]>;
};

/// The bytes of `object`, with zeros for its padding. They are all zero if `T` has a pointer or a
/// union, or if `T{}` is no constant expression.
template <class T>
bytes_of<T> value_bytes(const T& object) {
  return [bytes = std::bit_cast<bytes_of<T>>(object)]<std::size_t... Byte>(
             std::index_sequence<Byte...> /*all*/) {
    return bytes_of<T>{(holds_a_value<T, Byte> ? bytes[Byte] : static_cast<unsigned char>(0))...};
  }(std::make_index_sequence<sizeof(T)>{});
}

/// One field of a rule. The members of an array, or of a struct within, count as fields themselves.
struct field_type {
  std::size_t size;
  std::size_t alignment;
  /// Null for an empty base class.
  std::string (*describe)(const unsigned char* bytes);
};

/// A number, or for any other type the values of its bytes.
template <class T>
std::string describe_value(const T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return (std::bit_cast<unsigned char>(value) & 1U) != 0 ? "true" : "false";
  } else if constexpr (std::is_enum_v<T>) {
    return describe_value(static_cast<std::underlying_type_t<T>>(value));
  } else if constexpr (std::is_arithmetic_v<T>) {
    return concat(+value);
  } else if constexpr (std::is_pointer_v<T>) {
    return "a pointer";  // An address differs from one process to the next.
  } else {
    std::string list;
    for (const unsigned char byte : value_bytes(value)) {
      list += concat(list.empty() ? "" : " ", +byte);
    }
    return "the bytes " + list;
  }
}

template <class T>
std::string describe_value(const std::optional<T>& value) {
  return value ? describe_value(*value) : "unset";
}

/// Stands for a field in an aggregate's braces. It adds that field's type to a list, and fills the
/// field with zeros, but for a first byte of 1 in the `marked` one.
struct probe {
  std::vector<field_type>* found;
  std::size_t marked;

  template <class Field, class Value = Field>
  [[nodiscard]] Field fill() const {
    bytes_of<Value> bytes{};
    bytes[0] = found->size() == marked ? 1 : 0;
    const auto describe = [](const unsigned char* first) {
      bytes_of<Field> copy;
      std::memcpy(copy.data(), first, copy.size());
      return describe_value(std::bit_cast<Field>(copy));
    };
    found->push_back({sizeof(Field), alignof(Field), std::is_empty_v<Field> ? nullptr : +describe});
    return std::bit_cast<Value>(bytes);
  }
};

// NOLINTBEGIN(google-explicit-constructor): the braces convert implicitly
/// It does not convert to an aggregate with members, so the braces go on to those members.
struct field_probe : probe {
  template <class T>
    requires(std::is_trivially_copyable_v<T> &&
             (!std::is_aggregate_v<T> || std::is_empty_v<T> || std::is_union_v<T>))
  operator T() const {
    return fill<T>();
  }
};

/// An optional would take a `field_probe` for its value, so it has a probe of its own.
struct optional_probe : probe {
  template <class T>
  operator std::optional<T>() const {
    return fill<std::optional<T>, T>();
  }
};
// NOLINTEND(google-explicit-constructor)

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#pragma GCC diagnostic ignored "-Wconversion"

inline constexpr std::size_t most_probed_fields = 64;

/// The bytes of an aggregate that is built from as many probes as it takes.
template <class T, class... Probes>
bytes_of<T> build_from_probes(probe each) {
  constexpr bool has_room = sizeof...(Probes) < most_probed_fields;
  if constexpr (has_room && requires { T{Probes{}..., optional_probe{}}; }) {
    return build_from_probes<T, Probes..., optional_probe>(each);
  } else if constexpr (has_room && requires { T{Probes{}..., field_probe{}}; }) {
    return build_from_probes<T, Probes..., field_probe>(each);
  } else if constexpr (sizeof...(Probes) > 0) {
    return std::bit_cast<bytes_of<T>>(T{Probes{each}...});
  } else {
    return {};
  }
}

#pragma GCC diagnostic pop

/// Calls `visit(position, offset, text)` for each field that can be found, counting from 1. A field
/// is found by marking it and looking for the mark, since only the compiler knows the layout.
/// Returns whether all were.
template <class T, class Visit>
bool for_each_field(const T& object, Visit visit) {
  std::vector<field_type> fields;
  const bytes_of<T> unmarked = build_from_probes<T>({&fields, SIZE_MAX});
  bool found_all = !fields.empty() && fields.size() < most_probed_fields;
  std::size_t position = 0;
  std::size_t end = 0;
  for (std::size_t k = 0; k < fields.size(); ++k) {
    if (const field_type& field = fields[k]; field.describe != nullptr) {
      std::vector<field_type> again;
      const bytes_of<T> marked = build_from_probes<T>({&again, k});
      std::size_t offset = round_up(end, field.alignment);
      while (offset + field.size <= sizeof(T) && (marked[offset] != 1 || unmarked[offset] != 0)) {
        offset += field.alignment;
      }
      ++position;
      if (offset + field.size <= sizeof(T)) {
        visit(position, offset,
              field.describe(reinterpret_cast<const unsigned char*>(&object) + offset));
        end = offset + field.size;
      } else {
        found_all = false;
      }
    }
  }
  return found_all;
}

/// A name and a value, as messages and checkpoints give them.
using setting = std::pair<std::string, std::string>;

/// What a rule's `field_names` call the field at a position, if it has them.
template <class Rule>
std::string name_of_field(std::size_t position) {
  if constexpr (requires { std::string{Rule::field_names.at(position)}; }) {
    if (position <= Rule::field_names.size()) {
      return std::string{Rule::field_names.at(position - 1)};
    }
  }
  return concat("field ", position, " of ", Rule::name);
}

/// Such as {"nesterov", "true"}, or {"field 3 of clamped_sgd", "0.25"}.
template <optimizer_rule Rule>
std::vector<setting> own_fields(Rule rule) {
  std::array<bool, sizeof(Rule)> is_standard{};
  for_each_hyperparameter(rule, [&](std::string_view /*name*/, const auto& field) {
    // A static member lies outside the object.
    const auto offset =
        reinterpret_cast<std::uintptr_t>(&field) - reinterpret_cast<std::uintptr_t>(&rule);
    if (offset < sizeof(Rule)) {
      is_standard[offset] = true;
      // Or the rule's bytes would change with its schedule.
      std::memset(reinterpret_cast<unsigned char*>(&rule) + offset, 0, sizeof field);
    }
  });
  std::vector<setting> fields;
  if constexpr (std::is_aggregate_v<Rule>) {
    if (for_each_field(rule, [&](std::size_t position, std::size_t offset, std::string text) {
          if (!is_standard[offset]) {
            fields.emplace_back(name_of_field<Rule>(position), std::move(text));
          }
        })) {
      return fields;
    }
  }
  fields.emplace_back(concat("the fields of ", Rule::name), describe_value(rule));
  return fields;
}

}  // namespace shardstep::detail
