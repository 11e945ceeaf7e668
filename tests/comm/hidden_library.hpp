// A shared library that is built with hidden visibility, as Python extensions are.
#pragma once

#include <atomic>

namespace test {

[[gnu::visibility("default")]] const std::atomic<bool>* buffers_abandoned_in_library();

}  // namespace test
