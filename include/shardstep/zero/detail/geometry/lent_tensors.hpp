#pragma once

// Where each tensor lies in the caller's buffers, and the checks on those.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/zero/caller_buffers.hpp>
#include <shardstep/zero/layout.hpp>

namespace shardstep::detail {

class lent_tensors {
 public:
  /// Throws `usage_error`, which names the tensor, unless the buffers are those of this model.
  lent_tensors(const layout& model, const storage_formats& formats, const caller_buffers& lent)
      : is_one_array(is_flat(lent)), model_(model) {
    const std::vector<lent_pair>& arrays = arrays_of(lent);
    if (arrays.size() != (is_one_array ? 1 : model.tensors().size())) {
      is_one_array ? fail("tensors were added to flat buffers; give two flat arrays, or a list")
                   : fail("the buffers list ", arrays.size(), " tensors, and the layout has ",
                          model.tensors().size(), "; add each, in the layout's order");
    }
    is_one_array ? cut(arrays[0], formats) : take(arrays, formats);
    require_disjoint();
  }

  /// Collective. Ranks that are threads easily capture one array between them. Returns the error if
  /// this rank has, or else nothing.
  [[nodiscard]] std::string shared_with_another(communicator_ref ranks) const {
    const auto count = static_cast<std::size_t>(ranks.size());
    if (ranks.ranks_in_process() < ranks.size()) {
      return {};
    }
    std::vector<index_range> mine(claims_.size());
    std::ranges::transform(claims_, mine.begin(), &claim::addresses);
    std::vector<index_range> all(count * mine.size());
    ranks.all_gather(as_bytes(std::span{mine}), as_writable_bytes(std::span{all}));
    for (std::size_t i = 0; i < static_cast<std::size_t>(ranks.rank()) * mine.size(); ++i) {
      const auto own = std::ranges::upper_bound(mine, all[i].begin, {}, &index_range::end);
      if (own != mine.end() && own->begin < all[i].end) {
        return concat(claims_[static_cast<std::size_t>(own - mine.begin())].name,
                      " overlap the buffers of rank ", i / mine.size(),
                      "; give each rank arrays of its own");
      }
    }
    return {};
  }

  /// By `index_of` a tensor. A frozen tensor has no gradient.
  std::vector<std::byte*> weights;
  std::vector<std::byte*> gradients;
  bool is_one_array;

 private:
  struct claim {
    index_range addresses;
    std::string name;
  };

  void check(any_span array, format type, std::size_t size, std::string name) {
    if (array.size() != size) {
      fail(name, " have ", array.size(), " elements, where the layout has ", size);
    }
    if (size == 0) {
      return;
    }
    if (array.type != type) {
      fail(name, " are ", format_name(array.type), ", but this precision has them in ",
           format_name(type), "; choose the precision of your arrays");
    }
    const auto address = reinterpret_cast<std::uintptr_t>(array.bytes.data());
    if (address == 0 || address % array.width() != 0) {
      fail(name, address == 0 ? " are null" : " start in the middle of an element",
           "; give the address of the first element");
    }
    claims_.push_back({{address, address + array.bytes.size()}, std::move(name)});
  }

  void cut(const lent_pair& flat, const storage_formats& formats) {
    const bool omits_frozen = flat.gradients.size() == model_.trainable_parameters();
    check(flat.weights, formats.working, model_.parameters(), "the flat weights");
    check(flat.gradients, formats.gradient,
          omits_frozen ? model_.trainable_parameters() : model_.parameters(), "the flat gradients");
    std::size_t weight = 0;
    std::size_t gradient = 0;
    for (const tensor_id tensor : model_.tensors()) {
      const tensor_spec& spec = model_.tensor(tensor);
      if (spec.keep_fp32 && formats.working != format::fp32) {
        fail("tensor '", spec.name, "' is kept in fp32, so it cannot be in flat weights of ",
             format_name(formats.working), "; give a list of buffers");
      }
      weights.push_back(flat.weights.subspan(weight, 0).bytes.data());
      gradients.push_back(spec.frozen ? nullptr : flat.gradients.subspan(gradient, 0).bytes.data());
      weight += spec.size();
      gradient += spec.frozen && omits_frozen ? 0 : spec.size();
    }
  }

  void take(const std::vector<lent_pair>& list, const storage_formats& formats) {
    for (const tensor_id tensor : model_.tensors()) {
      const tensor_spec& spec = model_.tensor(tensor);
      const lent_pair& its = list[index_of(tensor)];
      check(its.weights, formats.working_of(spec), spec.size(),
            concat("the weights of '", spec.name, "'"));
      if (!spec.frozen) {
        check(its.gradients, formats.gradient, spec.size(),
              concat("the gradients of '", spec.name, "'"));
      }
      weights.push_back(its.weights.bytes.data());
      gradients.push_back(spec.frozen ? nullptr : its.gradients.bytes.data());
    }
  }

  void require_disjoint() {
    std::ranges::sort(claims_, {}, [](const claim& each) { return each.addresses.begin; });
    for (std::size_t i = 1; i < claims_.size(); ++i) {
      if (claims_[i].addresses.begin < claims_[i - 1].addresses.end) {
        fail(claims_[i - 1].name, " and ", claims_[i].name,
             " overlap; give each its own memory, and list a tied tensor once");
      }
    }
  }

  const layout& model_;
  std::vector<claim> claims_;
};

}  // namespace shardstep::detail
