#pragma once

#include <concepts>
#include <memory>
#include <type_traits>
#include <utility>

namespace shardstep::detail {

/// Borrows a callable, as C++26's `std::function_ref` does. It lets a function take a lambda
/// without being a template and without allocating. Use it only as a parameter.
template <class Signature>
class function_ref;

template <class Result, class... Arguments>
class function_ref<Result(Arguments...)> {
 public:
  template <std::invocable<Arguments...> Callable>
    requires(!std::same_as<std::remove_cvref_t<Callable>, function_ref>)
  function_ref(Callable&& callable)  // NOLINT(google-explicit-constructor): as a reference binds
      : callable_(static_cast<void*>(
            const_cast<std::remove_cvref_t<Callable>*>(std::addressof(callable)))),
        call_([](void* target, Arguments... arguments) {
          auto& typed = *static_cast<std::remove_reference_t<Callable>*>(target);
          return static_cast<Result>(typed(std::forward<Arguments>(arguments)...));
        }) {}

  Result operator()(Arguments... arguments) const {
    return call_(callable_, std::forward<Arguments>(arguments)...);
  }

 private:
  void* callable_;
  Result (*call_)(void*, Arguments...);
};

}  // namespace shardstep::detail
