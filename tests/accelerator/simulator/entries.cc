#include "entries.h"

#include <array>

namespace sim {
namespace {

template <class Type, size_t>
using Repeated = Type;

template <class Words, class Floats>
struct Signature;

template <size_t... w, size_t... f>
struct Signature<std::index_sequence<w...>, std::index_sequence<f...>> {
  using Function = void (*)(Repeated<Word, w>..., Repeated<double, f>...);

  template <size_t number>
  static void enter(Repeated<Word, w>... words, Repeated<double, f>... floats) {
    launch(number, Arguments{{words...}, {floats...}});
  }

  template <size_t... numbers>
  static constexpr std::array<Function, sizeof...(numbers)> entries(std::index_sequence<numbers...>) {
    return {enter<numbers>...};
  }

  static void call(void* function, const Arguments& arguments) {
    reinterpret_cast<Function>(function)(arguments.words[w]..., arguments.floats[f]...);
  }
};

using AnyKernel = Signature<std::make_index_sequence<kWords>, std::make_index_sequence<kFloats>>;

}  // namespace

void* entry(size_t number) {
  static constexpr auto entries = AnyKernel::entries(std::make_index_sequence<kEntries>());
  return reinterpret_cast<void*>(entries.at(number));
}

void call(void* function, const Arguments& arguments) { AnyKernel::call(function, arguments); }

}  // namespace sim
