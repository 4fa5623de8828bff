// Offers Paddle's CPU kernels as the device's own.
//
// Left to itself, Paddle would copy a missing kernel's inputs to the host and back. That loses writes through views,
// has almost no 16-bit arithmetic, and buries the program's own transfers among its copies. Here the CPU kernel works
// on the device's memory where it lies. Without a 16-bit version it computes in float32 and rounds, as devices do.
#include "kernels.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "entries.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/tensor_utils.h"
#include "simulator.h"

namespace sim {
namespace {

using phi::DataType;
using phi::DenseTensor;
using Holder = std::shared_ptr<phi::Allocation>;
using Inputs = std::vector<const DenseTensor*>;
using Outputs = std::vector<DenseTensor*>;

const std::vector<DataType> kDtypes = {DataType::BOOL,    DataType::UINT8,   DataType::INT8,
                                       DataType::INT32,   DataType::INT64,   DataType::FLOAT16,
                                       DataType::BFLOAT16, DataType::FLOAT32, DataType::FLOAT64};

// The CPU's 16-bit versions of these add up in 16 bits, and a GPU's in float32. Those of embedding_grad and
// gather_grad add up in 16 bits on both, and are left so.
const std::set<std::string> kAlwaysWidened = {"sum",         "sum_raw",       "mean_all",
                                              "expand_grad", "multiply_grad", "subtract_grad"};

bool is_16_bit(DataType dtype) { return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16; }

// Such an argument is passed in a floating-point register, and any other in a word.
bool is_float(phi::AttributeType type) {
  return type == phi::AttributeType::FLOAT32 || type == phi::AttributeType::FLOAT64;
}

struct Offer {
  std::string name;
  DataType dtype;
  phi::Kernel on_host;
  bool widened;  // `on_host` is the float32 kernel, and `dtype` has 16 bits
  bool wrong;    // its float results are a quarter too large
};

std::deque<Offer> offers;

void widen(const DenseTensor& from, float* to) {
  const size_t size = from.numel();
  if (from.dtype() == DataType::BFLOAT16) {
    const auto* bits = static_cast<const uint16_t*>(from.data());
    auto* wide_bits = reinterpret_cast<uint32_t*>(to);
    for (size_t i = 0; i < size; ++i) wide_bits[i] = uint32_t(bits[i]) << 16;
  } else {
    const auto* halves = static_cast<const phi::dtype::float16*>(from.data());
    for (size_t i = 0; i < size; ++i) to[i] = float(halves[i]);
  }
}

void narrow(const float* from, DenseTensor* to) {
  const size_t size = to->numel();
  if (to->dtype() == DataType::BFLOAT16) {
    const auto* wide_bits = reinterpret_cast<const uint32_t*>(from);
    auto* bits = static_cast<uint16_t*>(to->data());
    for (size_t i = 0; i < size; ++i) {
      const uint16_t nearest_even = (wide_bits[i] + 0x7fff + (wide_bits[i] >> 16 & 1)) >> 16;
      bits[i] = from[i] == from[i] ? nearest_even : 0x7fff;
    }
  } else {
    auto* halves = static_cast<phi::dtype::float16*>(to->data());
    for (size_t i = 0; i < size; ++i) halves[i] = phi::dtype::float16(from[i]);
  }
}

// One call of a kernel. Each tensor gets a stand-in on the host, and the results are then moved to the device.
class Launch {
 public:
  Launch(const Offer& offer, const Arguments& arguments)
      : offer_(offer),
        arguments_(arguments),
        device_(*reinterpret_cast<const phi::DeviceContext*>(arguments.words[0])),
        host_(*phi::DeviceContextPool::Instance().Get(phi::CPUPlace())) {}

  void run() {
    const phi::KernelArgsDef& signature = offer_.on_host.args_def();
    Word* word = arguments_.words;
    *word++ = address(host_);
    for (const auto& input : signature.input_defs()) replace_input(input.type_index, word++);
    for (const auto& attribute : signature.attribute_defs()) {
      if (attribute.type_index == phi::AttributeType::DATA_TYPE) replace_dtype(word);
      word += !is_float(attribute.type_index);
    }
    for (const auto& output : signature.output_defs()) replace_output(output.type_index, word++);

    if (skips_arithmetic()) {
      for (DenseTensor* output : outputs_) device_.Alloc(output, output->dtype());
      return;
    }
    for (auto& [tensor, on_host] : stand_ins_) give_values(*tensor, &on_host);
    for (auto& [tensor, on_host] : optionals_) on_host = stand_ins_.at(tensor);
    call(offer_.on_host.GetVariadicKernelFn<void*>(), arguments_);
    for (DenseTensor* output : outputs_) take_result(stand_ins_.at(output), output);
  }

 private:
  template <class Type>
  static Word address(const Type& value) {
    return reinterpret_cast<Word>(&value);
  }

  bool is_widened(DataType dtype) const { return offer_.widened && dtype == offer_.dtype; }

  // A tensor that is both input and output has one stand-in, which is how a kernel knows that it works in place.
  DenseTensor* stand_in(const DenseTensor* tensor) { return tensor ? &stand_ins_[tensor] : nullptr; }

  Inputs stand_ins(const Inputs& tensors) {
    Inputs on_host;
    for (const DenseTensor* tensor : tensors) on_host.push_back(stand_in(tensor));
    return on_host;
  }

  void replace_input(std::type_index type, Word* word) {
    if (type == typeid(DenseTensor)) {
      *word = address(*stand_in(reinterpret_cast<const DenseTensor*>(*word)));
    } else if (type == typeid(paddle::optional<DenseTensor>)) {
      const auto& given = *reinterpret_cast<const paddle::optional<DenseTensor>*>(*word);
      if (!given) return;
      stand_in(given.get_ptr());
      *word = address(optionals_[given.get_ptr()]);
    } else {
      *word = address(input_lists_.emplace_back(stand_ins(*reinterpret_cast<const Inputs*>(*word))));
    }
  }

  void replace_dtype(Word* word) const {
    if (is_widened(static_cast<DataType>(*word))) *word = static_cast<Word>(DataType::FLOAT32);
  }

  DenseTensor* output_stand_in(DenseTensor* output) {
    if (output) outputs_.push_back(output);
    return stand_in(output);
  }

  void replace_output(std::type_index type, Word* word) {
    if (type == typeid(DenseTensor*)) {
      *word = reinterpret_cast<Word>(output_stand_in(reinterpret_cast<DenseTensor*>(*word)));
      return;
    }
    Outputs& on_host = output_lists_.emplace_back();
    for (DenseTensor* output : *reinterpret_cast<Outputs*>(*word)) on_host.push_back(output_stand_in(output));
    *word = address(on_host);
  }

  // With SIM_SHAPES_ONLY, Paddle's shape inference is all that runs of a float operator. Integers are still computed,
  // because they may be indices or sizes.
  bool skips_arithmetic() const {
    static const bool shapes_only = setting("SIM_SHAPES_ONLY") == "1";
    const auto is_sized = [](const DenseTensor* output) { return !common::contain_unknown_dim(output->dims()); };
    const bool on_floats = is_16_bit(offer_.dtype) || offer_.dtype == DataType::FLOAT32;
    return shapes_only && on_floats && std::all_of(outputs_.begin(), outputs_.end(), is_sized);
  }

  void give_values(const DenseTensor& tensor, DenseTensor* on_host) {
    const Holder& memory = tensor.Holder();
    if (memory && !is_widened(tensor.dtype())) {
      Holder& alias = aliases_[memory];
      if (!alias) alias = std::make_shared<phi::Allocation>(memory->ptr(), memory->size(), phi::CPUPlace());
      *on_host = DenseTensor(alias, tensor.meta());
      return;
    }
    phi::DenseTensorMeta* meta = phi::DenseTensorUtils::GetMutableMeta(on_host);
    *meta = tensor.meta();
    if (!is_widened(tensor.dtype())) return;
    meta->dtype = DataType::FLOAT32;
    meta->offset = 0;
    // A backward kernel may be given a tensor only for its shape.
    if (memory && memory->ptr()) widen(tensor, static_cast<float*>(host_.Alloc(on_host, DataType::FLOAT32)));
  }

  void take_result(const DenseTensor& result, DenseTensor* output) {
    phi::DenseTensorMeta* meta = phi::DenseTensorUtils::GetMutableMeta(output);
    if (offer_.wrong && result.Holder() && result.numel() > 0 && result.dtype() == DataType::FLOAT32) {
      auto* values = const_cast<float*>(static_cast<const float*>(result.data()));
      std::for_each(values, values + result.numel(), [](float& value) { value *= 1.25f; });
    }
    const auto is_alias = [&](const auto& pair) { return pair.second == result.Holder(); };
    if (const auto found = std::find_if(aliases_.begin(), aliases_.end(), is_alias); found != aliases_.end()) {
      *meta = result.meta();  // written in place, or a view of an input
      output->ResetHolder(found->first);
      return;
    }
    const bool narrowed = is_widened(output->dtype()) && result.dtype() == DataType::FLOAT32;
    meta->dims = result.dims();
    meta->strides = result.strides();
    if (!result.Holder()) return;
    void* destination = device_.Alloc(output, narrowed ? offer_.dtype : result.dtype());
    if (result.numel() == 0) return;
    if (narrowed) {
      narrow(static_cast<const float*>(result.data()), output);
    } else {
      std::memcpy(destination, result.data(), result.numel() * phi::SizeOf(result.dtype()));
    }
  }

  const Offer& offer_;
  Arguments arguments_;
  const phi::DeviceContext& device_;
  const phi::DeviceContext& host_;
  std::map<const DenseTensor*, DenseTensor> stand_ins_;
  std::map<const DenseTensor*, paddle::optional<DenseTensor>> optionals_;
  std::map<Holder, Holder> aliases_;  // the device's memory, and the same addresses declared to be the host's
  std::deque<Inputs> input_lists_;
  std::deque<Outputs> output_lists_;
  Outputs outputs_;
};

// Whether `Launch` knows all of its arguments. Paddle's own fall-back serves the few other kernels.
bool can_launch(const phi::Kernel& kernel) {
  if (kernel.GetKernelRegisteredType() != phi::KernelRegisteredType::FUNCTION) return false;
  const phi::KernelArgsDef& signature = kernel.args_def();
  for (const auto& input : signature.input_defs()) {
    const std::type_index type = input.type_index;
    if (type != typeid(DenseTensor) && type != typeid(paddle::optional<DenseTensor>) && type != typeid(Inputs)) {
      return false;
    }
  }
  for (const auto& output : signature.output_defs()) {
    if (output.type_index != typeid(DenseTensor*) && output.type_index != typeid(Outputs)) return false;
  }
  size_t floats = 0;
  for (const auto& attribute : signature.attribute_defs()) {
    if (attribute.type_index == phi::AttributeType::PLACE) return false;
    floats += is_float(attribute.type_index);
  }
  const size_t tensors = signature.input_defs().size() + signature.output_defs().size();
  const size_t all = 1 + tensors + signature.attribute_defs().size();
  return floats <= kFloats && all - floats <= kWords;
}

phi::KernelKey key(phi::Backend backend, DataType dtype) { return {backend, phi::DataLayout::ALL_LAYOUT, dtype}; }

void offer(const std::string& name, DataType dtype, const phi::Kernel& on_host, bool widened) {
  if (!can_launch(on_host) || has_fault("missing:" + name)) return;
  const phi::Backend backend = paddle::experimental::StringToBackend(kName);
  const auto never_boxed = [name](phi::KernelContext*) {
    PADDLE_THROW(common::errors::Unimplemented("The simulated device runs %s in dynamic mode only.", name));
  };
  phi::Kernel kernel(never_boxed, entry(offers.size()));
  *kernel.mutable_args_def() = on_host.args_def();
  const auto move_to_device = [&](phi::TensorArgDef& tensor) {
    if (tensor.backend == phi::Backend::CPU) tensor.backend = backend;
    if (widened && tensor.dtype == DataType::FLOAT32) tensor.dtype = dtype;
  };
  for (auto& input : kernel.mutable_args_def()->input_defs()) move_to_device(input);
  for (auto& output : kernel.mutable_args_def()->output_defs()) move_to_device(output);
  offers.push_back({name, dtype, on_host, widened, has_fault("wrong:" + name)});
  phi::KernelFactory::Instance().kernels()[name][key(backend, dtype)] = kernel;
}

}  // namespace

bool has_fault(const std::string& fault) {
  static const std::string faults = "," + setting("SIM_FAULTS") + ",";
  return faults.find("," + fault + ",") != std::string::npos;
}

void launch(size_t number, Arguments arguments) {
  count("operators");
  count("operator/" + offers[number].name);
  Launch(offers[number], arguments).run();
}

void offer_kernels() {
  const phi::KernelNameMap stock = phi::KernelFactory::Instance().kernels();
  for (const auto& [name, kernels] : stock) {
    if (kernels.count(key(phi::Backend::CUSTOM, DataType::FLOAT32))) continue;  // Paddle has it for every plug-in
    const auto wide = kernels.find(key(phi::Backend::CPU, DataType::FLOAT32));
    for (const DataType dtype : kDtypes) {
      const auto own = kernels.find(key(phi::Backend::CPU, dtype));
      if (is_16_bit(dtype) && wide != kernels.end() && (own == kernels.end() || kAlwaysWidened.count(name))) {
        offer(name, dtype, wide->second, true);
      } else if (own != kernels.end()) {
        offer(name, dtype, own->second, false);
      }
    }
  }
  for (const FusedOperator& fused : fused_operators()) {
    for (const DataType dtype : fused.dtypes) offer(fused.name, dtype, fused.kernel, is_16_bit(dtype));
  }
}

}  // namespace sim
