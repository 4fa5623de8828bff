#pragma once

#include <string>
#include <vector>

#include "paddle/phi/core/kernel_factory.h"

namespace sim {

// An operator that the CPU lacks. Its kernel takes float32 on the host, and the device offers it for `dtypes`.
struct FusedOperator {
  std::string name;
  std::vector<phi::DataType> dtypes;
  phi::Kernel kernel;
};

std::vector<FusedOperator> fused_operators();

// Whether SIM_FAULTS lists this fault.
bool has_fault(const std::string& fault);

}  // namespace sim
