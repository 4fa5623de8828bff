// Eight devices whose memory is the host's, within a budget. All work is done by the time that its call returns.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <numeric>

#include "paddle/phi/backends/device_ext.h"
#include "simulator.h"

namespace {

constexpr int kDevices = 8;
constexpr size_t kAlignment = 256;
constexpr size_t kPoisonedBytes = 4 << 20;  // of each allocation; pages beyond cost nothing until they are used

struct Memory {
  std::atomic<size_t> budget{0}, used{0};
  size_t free() const { return budget - std::min(budget.load(), used.load()); }
};

std::array<Memory, kDevices> memories;
int current_device = 0;

C_Status allocate(C_Device device, void** pointer, size_t bytes) {
  Memory& memory = memories[device->id];
  if (bytes > memory.free() || posix_memalign(pointer, kAlignment, bytes)) return C_FAILED;
  memory.used += bytes;
  // All ones is NaN in every float type, so reading what was never written shows.
  std::memset(*pointer, 0xff, std::min(bytes, kPoisonedBytes));
  return C_SUCCESS;
}

C_Status deallocate(C_Device device, void* pointer, size_t bytes) {
  std::free(pointer);
  memories[device->id].used -= bytes;
  return C_SUCCESS;
}

// A real copy to or from the host waits for the work queued before it, for ever if that is a collective with a dead
// peer. Here it waits for as long as a file exists.
void wait_while_stalled() {
  static const std::string file = sim::setting("SIM_STALL_FILE");
  if (file.empty() || access(file.c_str(), F_OK)) return;
  fprintf(stderr, "sim: a copy is stalled\n");
  while (!access(file.c_str(), F_OK)) usleep(20'000);
}

C_Status copy_on_device(C_Device, void* to, const void* from, size_t bytes) {
  std::memmove(to, from, bytes);
  return C_SUCCESS;
}

C_Status upload(C_Device device, void* to, const void* from, size_t bytes) {
  wait_while_stalled();
  sim::count("uploads");
  sim::count("uploaded_bytes", bytes);
  return copy_on_device(device, to, from, bytes);
}

C_Status download(C_Device device, void* to, const void* from, size_t bytes) {
  wait_while_stalled();
  sim::count("downloads");
  sim::count("downloaded_bytes", bytes);
  return copy_on_device(device, to, from, bytes);
}

template <auto copy>
C_Status on_stream(C_Device device, C_Stream, void* to, const void* from, size_t bytes) {
  return copy(device, to, from, bytes);
}

const auto nothing_to_do = [](auto...) { return C_SUCCESS; };

void offer_devices(C_DeviceInterface* device) {
  device->initialize = nothing_to_do;
  device->finalize = nothing_to_do;
  device->init_device = nothing_to_do;
  device->deinit_device = nothing_to_do;
  device->get_device_count = [](size_t* count) {
    *count = kDevices;
    return C_SUCCESS;
  };
  device->get_device_list = [](size_t* ids) {
    std::iota(ids, ids + kDevices, 0);
    return C_SUCCESS;
  };
  device->set_device = [](C_Device chosen) {
    current_device = chosen->id;
    return C_SUCCESS;
  };
  device->get_device = [](C_Device current) {
    current->id = current_device;
    return C_SUCCESS;
  };
  device->is_bfloat16_supported = device->is_float16_supported = [](C_Device, bool* supported) {
    *supported = true;
    return C_SUCCESS;
  };
}

void offer_streams(C_DeviceInterface* device) {
  static char handle;  // streams and events have no state, but Paddle wants an address
  device->create_stream = [](C_Device, C_Stream* stream) {
    *stream = reinterpret_cast<C_Stream>(&handle);
    return C_SUCCESS;
  };
  device->create_event = [](C_Device, C_Event* event) {
    *event = reinterpret_cast<C_Event>(&handle);
    return C_SUCCESS;
  };
  device->stream_add_callback = [](C_Device owner, C_Stream stream, C_Callback callback, void* data) {
    C_Status status = C_SUCCESS;
    callback(owner, stream, data, &status);
    return status;
  };
  device->destroy_stream = nothing_to_do;
  device->query_stream = nothing_to_do;
  device->record_event = nothing_to_do;
  device->destroy_event = nothing_to_do;
  device->query_event = nothing_to_do;
  device->synchronize_device = nothing_to_do;
  device->synchronize_stream = nothing_to_do;
  device->synchronize_event = nothing_to_do;
  device->stream_wait_event = nothing_to_do;
}

void offer_memory(C_DeviceInterface* device) {
  for (Memory& memory : memories) memory.budget = std::stod(sim::setting("SIM_MEMORY_MB", "16384")) * (1 << 20);
  device->device_memory_allocate = allocate;
  device->device_memory_deallocate = deallocate;
  device->device_memory_set = [](C_Device, void* pointer, unsigned char value, size_t bytes) {
    std::memset(pointer, value, bytes);
    return C_SUCCESS;
  };
  device->device_memory_stats = [](C_Device which, size_t* total, size_t* free) {
    *total = memories[which->id].budget;
    *free = memories[which->id].free();
    return C_SUCCESS;
  };
  device->device_min_chunk_size = [](C_Device, size_t* bytes) {
    *bytes = kAlignment;
    return C_SUCCESS;
  };
  device->memory_copy_h2d = upload;
  device->memory_copy_d2h = download;
  device->memory_copy_d2d = copy_on_device;
  device->async_memory_copy_h2d = on_stream<upload>;
  device->async_memory_copy_d2h = on_stream<download>;
  device->async_memory_copy_d2d = on_stream<copy_on_device>;
  // A rank has one device, so a tensor on another one is a mistake.
  device->memory_copy_p2p = [](auto...) { return C_ERROR; };
  device->async_memory_copy_p2p = [](auto...) { return C_ERROR; };
}

}  // namespace

extern "C" void sim_set_memory_budget(int device, size_t bytes) { memories.at(device).budget = bytes; }

extern "C" void InitPlugin(CustomRuntimeParams* plugin) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(plugin);
  plugin->device_type = const_cast<char*>(sim::kName);
  plugin->sub_device_type = const_cast<char*>("1");
  offer_devices(plugin->interface);
  offer_streams(plugin->interface);
  offer_memory(plugin->interface);
  sim::offer_collectives(plugin->interface);
  sim::offer_kernels();
}
