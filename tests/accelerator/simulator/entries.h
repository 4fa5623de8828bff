// Paddle calls a kernel through a bare function pointer, with that kernel's own signature. One function can stand in
// for all of them, because every argument is either a word (a reference, pointer, integer or enum) or a float, and the
// calling conventions of x86-64 and AArch64 pass those two kinds apart, each in order. So a function that takes enough
// words and floats receives any kernel's arguments and can hand them on. Those beyond the true count are never used.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace sim {

using Word = uintptr_t;
constexpr size_t kWords = 28;
constexpr size_t kFloats = 8;
constexpr size_t kEntries = 5120;

struct Arguments {
  Word words[kWords];
  double floats[kFloats];
};

// A function that calls `launch` with this number and its own arguments.
void* entry(size_t number);
void launch(size_t number, Arguments arguments);

// Calls a kernel's function.
void call(void* function, const Arguments& arguments);

}  // namespace sim
