// A thread runs until it must wait, and a warp until it reaches a barrier, so threads drift as far
// apart as CUDA lets them. Under one of the two orders, a missing barrier then gives a wrong
// result.
//
//   STAND_IN_REVERSED=1              blocks, warps and lanes run from the last to the first
//   STAND_IN_DROP_BARRIER=file:line  that barrier does nothing, and an endless loop is a fault
#include "threads.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace stand_in {

Index threadIdx, blockIdx, gridDim;
int barriers;

namespace {

constexpr unsigned WARP = 32;
// Not a power of two, or the tops of all the stacks would share a few sets of the cache.
constexpr size_t STACK_BYTES = (64 << 10) + 576;
// Without a barrier, a kernel may loop for ever on a stale value. No block of the quick tests
// passes this many otherwise, as their run with every barrier shows.
constexpr int ENDLESS_BARRIERS = 20'000;

enum class State { AT_EXCHANGE, AT_BARRIER, DONE };

using Place = void* [5];

struct Fiber {
  Place place;
  bool started;
  State state;
  Site site;
  uint64_t value;
};

const bool reversed = std::getenv("STAND_IN_REVERSED");
const char* const dropped = std::getenv("STAND_IN_DROP_BARRIER");

Fiber fibers[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
Place scheduler;
Kernel kernel;
const void* args;
Fault fault;
// On the heap, where AddressSanitizer guards its ends.
std::vector<unsigned char> block_memory, dynamic_memory;
uint64_t exchanged[WARP];
bool any_vote;

// swapcontext makes a system call, which would be most of the run.
#define SWITCHES __attribute__((noinline, no_sanitize("address", "undefined")))

SWITCHES void jump(Place to) { __builtin_longjmp(to, 1); }

SWITCHES void transfer(Place from, Place to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void wait(State state, Site site, uint64_t value) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state, fiber.site = site, fiber.value = value;
  transfer(fiber.place, scheduler);
}

// The fiber is never resumed.
void stop(Fault reason) {
  fault = reason;
  wait(State::DONE, {}, 0);
}

void serve() {
  for (;;) {
    kernel.body(args);
    wait(State::DONE, {}, 0);
  }
}

SWITCHES void start(unsigned thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, serve, 0);
  fibers[threadIdx.x].started = true;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

unsigned in_order(unsigned i, unsigned count) { return reversed ? count - 1 - i : i; }

// All of them must be waiting at the same line.
bool together(const Fiber* first, unsigned count) {
  const auto same = [&](const Fiber& f) {
    return f.state == first->state && f.site.line == first->site.line &&
           f.site.file == first->site.file;
  };
  if (fault == Fault::NONE && !std::all_of(first, first + count, same)) fault = Fault::DIVERGED;
  return fault == Fault::NONE;
}

void run_warp(unsigned first) {
  for (;;) {
    for (unsigned i = 0; i < WARP && fault == Fault::NONE; ++i) {
      threadIdx.x = first + in_order(i, WARP);
      Fiber& fiber = fibers[threadIdx.x];
      fiber.started ? transfer(scheduler, fiber.place) : start(threadIdx.x);
    }
    if (!together(fibers + first, WARP) || fibers[first].state != State::AT_EXCHANGE) return;
    for (unsigned lane = 0; lane < WARP; ++lane) exchanged[lane] = fibers[first + lane].value;
  }
}

void run_block(unsigned threads) {
  // NaN as a float, and -1 as an index.
  std::fill(block_memory.begin(), block_memory.end(), 0xff);
  std::fill(dynamic_memory.begin(), dynamic_memory.end(), 0xff);
  for (int passed = 0;; ++passed) {
    if (dropped && passed == ENDLESS_BARRIERS) fault = Fault::ENDLESS;
    const unsigned warps = threads / WARP;
    for (unsigned i = 0; i < warps && fault == Fault::NONE; ++i)
      run_warp(in_order(i, warps) * WARP);
    if (!together(fibers, threads) || fibers[0].state == State::DONE) return;
    ++barriers;
    any_vote = std::any_of(fibers, fibers + threads, [](const Fiber& f) { return f.value; });
  }
}

}  // namespace

Fault run(Kernel to_run, const void* its_args, Index grid, unsigned threads, size_t shared_bytes) {
  kernel = to_run, args = its_args, gridDim = grid, fault = Fault::NONE;
  block_memory = std::vector<unsigned char>();
  dynamic_memory = std::vector<unsigned char>(shared_bytes);
  for (unsigned y = 0; y < grid.y; ++y) {
    for (unsigned x = 0; x < grid.x && fault == Fault::NONE; ++x) {
      blockIdx = {in_order(x, grid.x), in_order(y, grid.y), 0};
      run_block(threads);
    }
  }
  if (fault != Fault::NONE) {
    for (Fiber& fiber : fibers) fiber.started = false;
  }
  return fault;
}

void* shared(size_t bytes) {
  if (bytes + dynamic_memory.size() > MAX_SHARED_BYTES) stop(Fault::TOO_MUCH_SHARED);
  if (block_memory.empty()) block_memory.assign(bytes, 0xff);
  return block_memory.data();
}

void* dynamic_shared() { return dynamic_memory.data(); }

bool barrier(bool vote, Site site) {
  if (dropped && std::atoi(std::strrchr(dropped, ':') + 1) == site.line &&
      std::strncmp(dropped, site.file, std::strlen(site.file)) == 0) {
    return vote;
  }
  wait(State::AT_BARRIER, site, vote);
  return any_vote;
}

const uint64_t* exchange(uint64_t value, Site site) {
  wait(State::AT_EXCHANGE, site, value);
  return exchanged;
}

void misaligned() { stop(Fault::MISALIGNED); }

}  // namespace stand_in
