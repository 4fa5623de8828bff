// A simulated accelerator, which Paddle loads as the plug-in device "sim".
//
//   device.cc       memory with a budget, copies, and the entry point
//   kernels.cc      Paddle's CPU kernels, offered as the device's own
//   entries.cc      one function address for each of those kernels
//   fused.cc        naive versions of the operators that only accelerators have
//   collectives.cc  communication between ranks
//   waiting.cc      deadlines, and the report of who waits for what
//   counts.cc       what tests and benchmarks read
#pragma once

#include <cstdlib>
#include <string>

struct C_DeviceInterface;

namespace sim {

constexpr char kName[] = "sim";

// The value of an environment variable.
inline std::string setting(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value && *value ? value : otherwise;
}

void count(const std::string& what, size_t amount = 1);
void offer_kernels();
void offer_collectives(C_DeviceInterface* device);

}  // namespace sim
