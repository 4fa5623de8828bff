// Waiting for other ranks. A wait that cannot end, or that passes its deadline, ends the process with a report.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

namespace sim {

// A process of the job. Its id is 0 until it has joined a communicator with this one.
struct Rank {
  int number;
  pid_t process;
};

Rank this_rank();

// Remembers a rank for reports.
void get_to_know(const Rank& peer);

// Returns once `is_done` does. That should block for at most `kPollMilliseconds`.
constexpr int kPollMilliseconds = 50;
void wait_for(pid_t peer, const std::string& what, const std::function<bool()>& is_done);

[[noreturn]] void fail(const std::string& report);

}  // namespace sim
