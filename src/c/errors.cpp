// Exceptions as statuses and messages.

#include <array>
#include <exception>
#include <new>
#include <string_view>

#include "boundary.hpp"

namespace shardstep::detail::c {
namespace {

/// It has no destructor, so an `atexit` handler can still read it.
thread_local std::array<char, 8192> last_message{};

shardstep_status failure(shardstep_status status, std::string_view message) noexcept {
  last_message[message.copy(last_message.data(), last_message.size() - 1)] = '\0';
  return status;
}

}  // namespace

shardstep_status guarded(function_ref<void()> call) noexcept {
  try {
    call();
    return SHARDSTEP_OK;
  } catch (const usage_error& thrown) {
    return failure(SHARDSTEP_USAGE_ERROR, thrown.what());
  } catch (const damaged_file_error& thrown) {
    return failure(SHARDSTEP_DAMAGED_FILE_ERROR, thrown.what());
  } catch (const io_error& thrown) {
    return failure(SHARDSTEP_IO_ERROR, thrown.what());
  } catch (const resource_error& thrown) {
    return failure(SHARDSTEP_RESOURCE_ERROR, thrown.what());
  } catch (const communication_error& thrown) {
    return failure(SHARDSTEP_COMMUNICATION_ERROR, thrown.what());
  } catch (const loss_scale_error& thrown) {
    return failure(SHARDSTEP_LOSS_SCALE_ERROR, thrown.what());
  } catch (const device_error& thrown) {
    return failure(SHARDSTEP_DEVICE_ERROR, thrown.what());
  } catch (const std::bad_alloc&) {
    return failure(SHARDSTEP_RESOURCE_ERROR, "shardstep: out of host memory");
  } catch (const std::exception& thrown) {
    return failure(SHARDSTEP_OTHER_ERROR, thrown.what());
  } catch (...) {
    return failure(SHARDSTEP_OTHER_ERROR, "shardstep: a callback threw an unknown exception");
  }
}

}  // namespace shardstep::detail::c

const char* shardstep_last_error() { return shardstep::detail::c::last_message.data(); }
