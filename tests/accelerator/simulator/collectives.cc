// Sends and collectives over Unix sockets, as strict as the strictest library of any device. Nothing is buffered and
// nothing is grouped: ranks first tell each other what they are calling, and data moves only once the calls match.
// As under NCCL, a rank whose peer has died goes on waiting.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <vector>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"
#include "simulator.h"
#include "waiting.h"

namespace sim {
namespace {

struct Peer {
  Rank rank;
  int socket;
};

struct Communicator {
  size_t own;               // this rank's place in it
  std::vector<Peer> peers;  // this rank's entry has no socket
};

struct Dtype {
  const char* name;
  size_t bytes;
};

const std::map<C_DataType, Dtype> kDtypes = {
    {BOOL, {"bool", 1}},       {UINT8, {"uint8", 1}},       {INT8, {"int8", 1}},
    {INT32, {"int32", 4}},     {INT64, {"int64", 8}},       {FLOAT16, {"float16", 2}},
    {FLOAT32, {"float32", 4}}, {BFLOAT16, {"bfloat16", 2}}, {FLOAT64, {"float64", 8}},
};
const std::map<C_CCLReduceOp, std::string> kReductions = {
    {SUM, "sum"}, {AVG, "mean"}, {MAX, "max"}, {MIN, "min"}, {PRODUCT, "product"}};

using Bytes = std::vector<char>;
constexpr size_t kCallBytes = 128;  // a call's description, padded
constexpr size_t kIdBytes = 32;

Communicator& communicator(C_CCLComm handle) { return *reinterpret_cast<Communicator*>(handle); }
std::string name(const Rank& rank) { return "rank " + std::to_string(rank.number); }
size_t bytes(size_t count, C_DataType dtype) { return count * kDtypes.at(dtype).bytes; }

std::string describe(const std::string& kind, size_t count, C_DataType dtype) {
  return kind + " of " + std::to_string(count) + " " + kDtypes.at(dtype).name;
}

bool is_ready(int socket, short event) {
  pollfd wanted{socket, event, 0};
  return poll(&wanted, 1, kPollMilliseconds) > 0;
}

// Moves `size` bytes with `transfer`, which is `send` or `recv`.
template <class Transfer>
void move_all(Transfer transfer, short event, const Peer& peer, char* data, size_t size, const std::string& call) {
  wait_for(peer.rank.process, "for " + name(peer.rank) + " in " + call, [&] {
    while (size && is_ready(peer.socket, event)) {
      const ssize_t moved = transfer(peer.socket, data, size, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (moved <= 0) {
        usleep(1000 * kPollMilliseconds);
        break;
      }
      data += moved;
      size -= moved;
    }
    return size == 0;
  });
}

void write_to(const Peer& peer, const void* data, size_t size, const std::string& call) {
  move_all(send, POLLOUT, peer, static_cast<char*>(const_cast<void*>(data)), size, call);
}

void read_from(const Peer& peer, void* data, size_t size, const std::string& call) {
  move_all(recv, POLLIN, peer, static_cast<char*>(data), size, call);
}

void announce(const Peer& peer, const std::string& call) {
  std::string padded = call;
  padded.resize(kCallBytes);
  write_to(peer, padded.data(), kCallBytes, call);
}

void expect(const Peer& peer, const std::string& call, const std::string& matching_call) {
  char theirs[kCallBytes];
  read_from(peer, theirs, kCallBytes, call);
  if (matching_call != theirs) {
    fail("deadlock: the calls of two ranks do not match.\n  " + name(this_rank()) + " waits for " + name(peer.rank) +
         " in " + call + "\n  " + name(peer.rank) + " waits for " + name(this_rank()) + " in " + theirs);
  }
}

// Every rank's data, one after the other. All collectives are made of this.
Bytes gather(C_CCLComm handle, const std::string& kind, const void* data, size_t count, C_DataType dtype) {
  const auto& [own, peers] = communicator(handle);
  const std::string call = describe(kind, count, dtype);
  const size_t size = bytes(count, dtype);
  sim::count("collectives");
  for (size_t other = 0; other < peers.size(); ++other) {
    if (other != own) announce(peers[other], call);
  }
  for (size_t other = 0; other < peers.size(); ++other) {
    if (other != own) expect(peers[other], call, call);
  }
  Bytes all(size * peers.size());
  for (size_t other = 0; other < peers.size(); ++other) {
    char* place = all.data() + other * size;
    if (other == own) {
      std::copy_n(static_cast<const char*>(data), size, place);
    } else if (other < own) {
      read_from(peers[other], place, size, call);
      write_to(peers[other], data, size, call);
    } else {
      write_to(peers[other], data, size, call);
      read_from(peers[other], place, size, call);
    }
  }
  return all;
}

// The elements of each rank's data that a reduction combines.
struct Range {
  size_t first, count, per_rank;
};

template <class Stored, class Computed = Stored>
void reduce_as(const Bytes& all, Range range, C_CCLReduceOp operation, void* result) {
  const auto* values = reinterpret_cast<const Stored*>(all.data()) + range.first;
  const size_t ranks = all.size() / sizeof(Stored) / range.per_rank;
  for (size_t i = 0; i < range.count; ++i) {
    Computed total = Computed(values[i]);
    for (size_t rank = 1; rank < ranks; ++rank) {
      const Computed next = Computed(values[rank * range.per_rank + i]);
      if (operation == SUM || operation == AVG) total += next;
      if (operation == PRODUCT) total *= next;
      if (operation == MAX) total = std::max(total, next);
      if (operation == MIN) total = std::min(total, next);
    }
    static_cast<Stored*>(result)[i] = Stored(operation == AVG ? total / Computed(ranks) : total);
  }
}

C_Status reduce(const Bytes& all, Range range, C_DataType dtype, C_CCLReduceOp operation, void* result) {
  const std::map<C_DataType, decltype(&reduce_as<float>)> by_dtype = {
      {UINT8, reduce_as<uint8_t>},
      {INT8, reduce_as<int8_t>},
      {INT32, reduce_as<int32_t>},
      {INT64, reduce_as<int64_t>},
      {FLOAT16, reduce_as<phi::dtype::float16, float>},
      {BFLOAT16, reduce_as<phi::dtype::bfloat16, float>},
      {FLOAT32, reduce_as<float>},
      {FLOAT64, reduce_as<double>},
  };
  if (!by_dtype.count(dtype)) return C_ERROR;
  if (range.count) by_dtype.at(dtype)(all, range, operation, result);
  return C_SUCCESS;
}

C_Status all_reduce(void* data, void* result, size_t count, C_DataType dtype, C_CCLReduceOp operation,
                    C_CCLComm handle, C_Stream) {
  const Bytes all = gather(handle, "all_reduce (" + kReductions.at(operation) + ")", data, count, dtype);
  return reduce(all, {0, count, count}, dtype, operation, result);
}

C_Status reduce_to_root(void* data, void* result, size_t count, C_DataType dtype, C_CCLReduceOp operation, size_t root,
                        C_CCLComm handle, C_Stream) {
  const auto& [own, peers] = communicator(handle);
  const std::string kind = "reduce (" + kReductions.at(operation) + ", to " + name(peers.at(root).rank) + ")";
  const Bytes all = gather(handle, kind, data, count, dtype);
  return own == root ? reduce(all, {0, count, count}, dtype, operation, result) : C_SUCCESS;
}

C_Status reduce_scatter(void* data, void* result, size_t count, C_DataType dtype, C_CCLReduceOp operation,
                        C_CCLComm handle, C_Stream) {
  const auto& [own, peers] = communicator(handle);
  const size_t per_rank = count * peers.size();
  const Bytes all = gather(handle, "reduce_scatter (" + kReductions.at(operation) + ")", data, per_rank, dtype);
  return reduce(all, {own * count, count, per_rank}, dtype, operation, result);
}

C_Status broadcast(void* data, size_t count, C_DataType dtype, size_t root, C_CCLComm handle, C_Stream) {
  const std::string kind = "broadcast (from " + name(communicator(handle).peers.at(root).rank) + ")";
  const Bytes all = gather(handle, kind, data, count, dtype);
  std::copy_n(all.data() + root * bytes(count, dtype), bytes(count, dtype), static_cast<char*>(data));
  return C_SUCCESS;
}

C_Status all_gather(void* data, void* result, size_t count, C_DataType dtype, C_CCLComm handle, C_Stream) {
  const Bytes all = gather(handle, "all_gather", data, count, dtype);
  std::copy(all.begin(), all.end(), static_cast<char*>(result));
  return C_SUCCESS;
}

C_Status send_to(void* data, size_t count, C_DataType dtype, size_t receiver, C_CCLComm handle, C_Stream) {
  const Peer& peer = communicator(handle).peers.at(receiver);
  const std::string call = describe("send", count, dtype);
  sim::count("sends");
  announce(peer, call);
  expect(peer, call, describe("receive", count, dtype));
  write_to(peer, data, bytes(count, dtype), call);
  return C_SUCCESS;
}

C_Status receive_from(void* data, size_t count, C_DataType dtype, size_t sender, C_CCLComm handle, C_Stream) {
  const Peer& peer = communicator(handle).peers.at(sender);
  const std::string call = describe("receive", count, dtype);
  announce(peer, call);
  expect(peer, call, describe("send", count, dtype));
  read_from(peer, data, bytes(count, dtype), call);
  return C_SUCCESS;
}

// A path, unlike a port, is also reached from a test's other network namespaces.
sockaddr_un socket_address(const C_CCLRootId* id, size_t place) {
  const std::string file = "paddle-sim-" + std::string(static_cast<char*>(id->data)) + "-" + std::to_string(place);
  sockaddr_un address{AF_UNIX, {}};
  ("/tmp/" + file).copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

void greet(int socket, Communicator* group) {
  struct Greeting {
    size_t place;
    Rank rank;
  } own{group->own, this_rank()}, theirs;
  const Peer stranger{{-1, 0}, socket};
  write_to(stranger, &own, sizeof own, "a greeting");
  read_from(stranger, &theirs, sizeof theirs, "a greeting");
  group->peers.at(theirs.place) = {theirs.rank, socket};
  get_to_know(theirs.rank);
}

// Blocks until all ranks have joined. Each connects to those before it, and accepts those after it.
C_Status join(size_t ranks, C_CCLRootId* id, size_t own, C_CCLComm* handle) {
  auto* group = new Communicator{own, std::vector<Peer>(ranks, Peer{this_rank(), -1})};
  const std::string what = "for the others to join a new group of " + std::to_string(ranks);
  const sockaddr_un own_address = socket_address(id, own);
  const int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  unlink(own_address.sun_path);
  if (bind(server, reinterpret_cast<const sockaddr*>(&own_address), sizeof own_address) || listen(server, ranks)) {
    return C_ERROR;
  }
  for (size_t earlier = 0; earlier < own; ++earlier) {
    const sockaddr_un address = socket_address(id, earlier);
    const int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    wait_for(0, what, [&] {
      if (!connect(connection, reinterpret_cast<const sockaddr*>(&address), sizeof address)) return true;
      usleep(5000);
      return false;
    });
    greet(connection, group);
  }
  for (size_t later = own + 1; later < ranks; ++later) {
    wait_for(0, what, [&] { return is_ready(server, POLLIN); });
    greet(accept4(server, nullptr, nullptr, SOCK_CLOEXEC), group);
  }
  close(server);
  unlink(own_address.sun_path);
  sim::count("communicators");
  *handle = reinterpret_cast<C_CCLComm>(group);
  return C_SUCCESS;
}

}  // namespace

void offer_collectives(C_DeviceInterface* device) {
  device->xccl_get_unique_id_size = [](size_t* size) {
    *size = kIdBytes;
    return C_SUCCESS;
  };
  device->xccl_get_unique_id = [](C_CCLRootId* id) {
    static int made = 0;
    snprintf(static_cast<char*>(id->data), id->sz, "%d-%d", getpid(), made++);
    return C_SUCCESS;
  };
  device->xccl_get_comm_name = [](C_CCLComm, char* text) {
    *text = 0;
    return C_SUCCESS;
  };
  device->xccl_comm_init_rank = join;
  device->xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };  // the sockets close with the process
  device->xccl_all_reduce = all_reduce;
  device->xccl_reduce = reduce_to_root;
  device->xccl_reduce_scatter = reduce_scatter;
  device->xccl_broadcast = broadcast;
  device->xccl_all_gather = all_gather;
  device->xccl_send = send_to;
  device->xccl_recv = receive_from;
  device->xccl_group_start = device->xccl_group_end = [] { return C_SUCCESS; };
}

}  // namespace sim
