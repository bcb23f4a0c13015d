// Runs a grid on the host. A block's threads are coroutines that take turns between barriers.
// They alternate between rising and falling order, so a missing barrier changes the result.
#include <ucontext.h>

#include <cstdlib>
#include <vector>

struct Index { unsigned x, y; };
Index threadIdx, blockIdx;

namespace {
constexpr size_t STACK_BYTES = 256 * 1024;
struct Thread { ucontext_t context; char* stack = nullptr; bool done; };
std::vector<Thread> threads;
ucontext_t scheduler;
void (*kernel)(const void*);
const void* job;

void body() {
  kernel(job);
  threads[threadIdx.x].done = true;
}

// Returns false if some threads wait at a barrier that others never reach.
bool run_block() {
  for (Thread& thread : threads) {
    if (!thread.stack) thread.stack = static_cast<char*>(std::malloc(STACK_BYTES));
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, STACK_BYTES};
    thread.context.uc_link = &scheduler;
    thread.done = false;
    makecontext(&thread.context, body, 0);
  }
  for (unsigned round = blockIdx.x;; round++) {
    size_t done = 0;
    for (size_t turn = 0; turn < threads.size(); turn++) {
      threadIdx.x = round / 2 % 2 ? threads.size() - 1 - turn : turn;
      swapcontext(&scheduler, &threads[threadIdx.x].context);
      done += threads[threadIdx.x].done;
    }
    if (done) return done == threads.size();
  }
}
}  // namespace

void __syncthreads() { swapcontext(&threads[threadIdx.x].context, &scheduler); }

extern "C" bool run_grid(void (*entry)(const void*), unsigned blocks, unsigned splits, unsigned block_size,
                         const void* argument) {
  kernel = entry;
  job = argument;
  threads.resize(block_size);
  for (blockIdx.y = 0; blockIdx.y < splits; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
      if (!run_block()) return false;
  return true;
}
