// A rank that has to wait leaves a note in a file, so that any rank can say what all of them are waiting for.
#include "waiting.h"

#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "simulator.h"

namespace sim {
namespace {

constexpr int kFailureStatus = 70;
// A note may be out of date while its rank waits for a processor, so a cycle has to last this long.
constexpr double kCycleSeconds = 5;

std::map<int, pid_t> known_ranks;

struct Note {
  pid_t awaited = 0;
  std::string what;
};

std::filesystem::path note_file(pid_t process) {
  return std::filesystem::temp_directory_path() / ("paddle-sim-wait-" + std::to_string(process));
}

Note read_note(pid_t process) {
  Note note;
  std::ifstream file(note_file(process));
  if (file >> note.awaited >> std::ws) std::getline(file, note.what);
  return note;
}

bool is_alive(pid_t process) { return kill(process, 0) == 0; }

bool waits_in_a_cycle() {
  std::set<pid_t> seen;
  pid_t process = getpid();
  while (process && is_alive(process) && seen.insert(process).second) process = read_note(process).awaited;
  return process == getpid();
}

std::string what_everyone_waits_for() {
  get_to_know(this_rank());
  std::string lines;
  for (const auto& [number, process] : known_ranks) {
    const std::string what = read_note(process).what;
    lines += "\n  rank " + std::to_string(number);
    if (!what.empty()) {
      lines += " waits " + what;
    } else {
      lines += is_alive(process) ? " is not waiting for the device" : " has gone";
    }
  }
  return lines;
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Rank this_rank() { return {std::stoi(setting("PADDLE_TRAINER_ID", "0")), getpid()}; }

void get_to_know(const Rank& peer) { known_ranks[peer.number] = peer.process; }

void wait_for(pid_t peer, const std::string& what, const std::function<bool()>& is_done) {
  if (is_done()) return;
  const std::string deadline = setting("SIM_DEADLINE_SECONDS", "120");
  std::ofstream(note_file(getpid())) << peer << " " << what;
  const double start = seconds_now();
  double last_without_cycle = start;
  while (!is_done()) {
    if (!waits_in_a_cycle()) last_without_cycle = seconds_now();
    if (seconds_now() - last_without_cycle > kCycleSeconds) {
      fail("deadlock: ranks wait for each other." + what_everyone_waits_for());
    }
    if (seconds_now() - start > std::stod(deadline)) {
      fail("deadlock: no answer in " + deadline + " s (SIM_DEADLINE_SECONDS)." + what_everyone_waits_for());
    }
  }
  std::filesystem::remove(note_file(getpid()));
}

void fail(const std::string& report) {
  fprintf(stderr, "sim: %s\n", report.c_str());
  sleep(1);  // the others in a deadlock report it too, and still need this rank's note
  std::filesystem::remove(note_file(getpid()));
  _exit(kFailureStatus);
}

}  // namespace sim
