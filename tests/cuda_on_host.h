// Just enough of CUDA to run a kernel's source on the CPU: a block's threads are fibers that run
// in sequence, and each yields at a barrier.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

using std::max;
using std::min;

struct float2 {
  float x, y;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float rsqrtf(float value) { return 1.f / std::sqrt(value); }

static struct { int x; } threadIdx, blockIdx;
static ucontext_t scheduler;
static std::vector<ucontext_t> fibers;
static std::function<void()> kernel_call;
static int finished;

inline void __syncthreads() { swapcontext(&fibers[threadIdx.x], &scheduler); }

// A kernel that lacks a barrier gives other results when its threads run `backwards`.
inline void run_blocks(int blocks, int threads, bool backwards, std::function<void()> call) {
  constexpr int STACK = 1 << 15;
  std::vector<char> stacks(threads * STACK);
  fibers.resize(threads);
  kernel_call = call;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (int thread = 0; thread < threads; ++thread) {
      getcontext(&fibers[thread]);
      fibers[thread].uc_stack = {&stacks[thread * STACK], 0, STACK};
      fibers[thread].uc_link = &scheduler;
      makecontext(&fibers[thread], [] { kernel_call(), ++finished; }, 0);
    }
    for (finished = 0; !finished;) {
      for (int step = 0; step < threads; ++step) {
        threadIdx.x = backwards ? threads - 1 - step : step;
        swapcontext(&scheduler, &fibers[threadIdx.x]);
      }
    }
    if (finished != threads) std::abort();  // some threads wait at a barrier that others skipped
  }
}
