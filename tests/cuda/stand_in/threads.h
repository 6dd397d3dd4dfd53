// Runs a kernel's grid on the host, one block at a time, with a fiber for each thread.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace stand_in {

struct Index {
  unsigned x, y, z;
};
extern Index threadIdx, blockIdx, gridDim;

constexpr unsigned MAX_THREADS = 1024;
constexpr size_t MAX_SHARED_BYTES = 48 << 10;

struct Kernel {
  size_t args_size;
  void (*body)(const void* args);
};
bool add_kernel(const char* name, Kernel kernel);

enum class Fault { NONE, MISALIGNED, TOO_MUCH_SHARED, DIVERGED, ENDLESS };

// How many barriers blocks have passed in this process, which measures a kernel's loops.
extern int barriers;

// One caller at a time.
Fault run(Kernel kernel, const void* args, Index grid, unsigned threads, size_t shared_bytes);

// The rest is for kernels.

// A line of their source.
struct Site {
  const char* file;
  int line;
};

// The block's shared memory, which starts as garbage.
void* shared(size_t bytes);
// Likewise, that which the launch asked for.
void* dynamic_shared();
// Waits for the whole block, and tells whether any thread voted true.
bool barrier(bool vote, Site site);
// Waits for the whole warp, and returns each lane's value. It is a fault if a lane goes elsewhere.
const uint64_t* exchange(uint64_t value, Site site);
void misaligned();

}  // namespace stand_in
