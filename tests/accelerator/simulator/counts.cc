// Counts of operator calls, uploads and downloads in this process.
#include <map>
#include <mutex>

#include "simulator.h"

namespace {

std::mutex mutex;
std::map<std::string, size_t> counts;

}  // namespace

void sim::count(const std::string& what, size_t amount) {
  std::lock_guard<std::mutex> lock(mutex);
  counts[what] += amount;
}

// A line "name count" for everything that has been counted. The text is valid until the next call.
extern "C" const char* sim_counts() {
  static std::string text;
  std::lock_guard<std::mutex> lock(mutex);
  text.clear();
  for (const auto& [what, total] : counts) text += what + " " + std::to_string(total) + "\n";
  return text.c_str();
}
