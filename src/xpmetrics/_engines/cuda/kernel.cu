// The loops of a CUDA kernel. source.py fills the two marked places from a program.
//
// `lanes` threads of a block share a result, and `splits` blocks may share it again. Each thread
// takes every (lanes * splits)-th sample. Nothing is atomic, so every run gives the same bits.
typedef long long i64;
#define INLINE __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define SLOTS(count) ((count) ? (count) : 1)

// @SIZES

struct Axis { i64 size, result_stride, strides[SLOTS(ARRAYS)]; };
struct State { double at[FIELDS]; };
struct Givens { double at[SLOTS(GIVENS)]; };
struct Place { char* at[SLOTS(ARRAYS)]; };

// Packed by launch.py and geometry.py, in this order.
struct Job {
  Score* scores;
  State* partials;
  const i64 *order, *starts;  // among groups: the samples sorted by code, and where each group starts
  char* arrays[ARRAYS + GIVENS + 1];  // operands, stores, givens and the running state
  i64 samples;  // may exceed the size of a lone sample axis
  i64 lanes, lanes_first, splits, gathers;
  i64 results, outputs;
  Axis result_axes[RESULT_AXES], sample_axes[SAMPLE_AXES];  // innermost first
  double constants[SLOTS(CONSTANTS)];
};

// Written out because CuPy compiles with -ftz, under which a cast loses subnormal floats.
#ifdef __CUDA_ARCH__
INLINE double from_float32(float x) { double y; asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x)); return y; }
INLINE double from_float16(unsigned short x) { double y; asm("cvt.f64.f16 %0, %1;" : "=d"(y) : "h"(x)); return y; }
INLINE float to_float32(double x) { float y; asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x)); return y; }
#endif
INLINE double from_bfloat16(unsigned short x) { return from_float32(__uint_as_float((unsigned)x << 16)); }
INLINE double maximum(double a, double b) { return a > b || a != a ? a : b; }
INLINE double minimum(double a, double b) { return a < b || a != a ? a : b; }

// @PROGRAM

INLINE void merge_into(State& state, const State& other) {
  if (other.at[0] == 0) return;
  state = state.at[0] == 0 ? other : merge(state, other);
}

// Moves `place` to the element `index` of some axes, and returns its result.
template <int COUNT>
INLINE i64 locate(Place& place, const Axis (&axes)[COUNT], i64 index) {
  i64 result = 0;
  EACH(k, COUNT) {
    i64 rest = k == COUNT - 1 ? 0 : index / axes[k].size, position = index - rest * axes[k].size;
    EACH(a, ARRAYS) place.at[a] += position * axes[k].strides[a];
    result += position * axes[k].result_stride;
    index = rest;
  }
  return result;
}

// One thread's way through its samples.
struct Walker {
  Place origin;
  Givens givens;
  State total, run;
  double limit;
  int room;  // samples that the run may yet take

  INLINE Place place_of(const Job& job, i64 index) const {
    Place place = origin;
    locate(place, job.sample_axes, GROUPED ? job.order[index] : index);
    return place;
  }

  // All N loads are issued before the first is used, to keep the memory busy.
  template <int N>
  INLINE void take(const Job& job, i64 index, i64 step) {
    Sample samples[N];
    EACH(i, N) samples[i] = load(place_of(job, index + i * step));
    bool renews = room < N;
    if (WATCHES_WEIGHTS) EACH(i, N) renews |= weight_of(job, givens, samples[i]) > limit;
    if (renews) {
      Sample heaviest = samples[0];
      if (WATCHES_WEIGHTS) EACH(i, N) {
        if (weight_of(job, givens, samples[i]) > weight_of(job, givens, heaviest)) heaviest = samples[i];
      }
      end_run();
      run = begin(job, givens, heaviest, total, limit);
      room = RUN_LENGTH;
    }
    room -= N;
    EACH(i, N) run = add(job, givens, samples[i], run, place_of(job, index + i * step));
  }

  INLINE void end_run() {
    if (run.at[0] != 0) merge_into(total, close_run(run));
  }

  INLINE void walk(const Job& job, i64 index, i64 stop, i64 step) {
    run = identity();
    limit = 0;
    room = 0;
    for (; index + (TILE - 1) * step < stop; index += TILE * step) take<TILE>(job, index, step);
    for (; index < stop; index += step) take<1>(job, index, step);
    end_run();
  }
};

// Leaves the state of all lanes in lane 0. Neighbouring lanes are `gap` threads apart.
INLINE void merge_lanes(State& state, int lane, int lanes, int gap) {
  constexpr int CHUNK = FIELDS < 16 ? FIELDS : 16;  // what fits in shared memory
  __shared__ double exchange[CHUNK][BLOCK];
  while (lanes > 1) {
    int kept = (lanes + 1) / 2;
    bool sends = lane >= kept && lane < lanes, receives = lane < lanes - kept;
    State other = identity();
    EACH(chunk, (FIELDS + CHUNK - 1) / CHUNK) {
      EACH(f, CHUNK) if (sends && chunk * CHUNK + f < FIELDS) exchange[f][threadIdx.x] = state.at[chunk * CHUNK + f];
      __syncthreads();
      EACH(f, CHUNK) if (receives && chunk * CHUNK + f < FIELDS) other.at[chunk * CHUNK + f] = exchange[f][threadIdx.x + kept * gap];
      __syncthreads();
    }
    merge_into(state, other);
    lanes = kept;
  }
}

// The grid is (blocks of results, splits). With splits, a second launch `gathers` the partials.
extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT_BLOCKS) scan(const Job job) {
  const int lanes = job.lanes, neighbours = BLOCK / lanes, thread = threadIdx.x;
  const int lane = job.lanes_first ? thread % lanes : thread / neighbours;
  const i64 slot = (i64)blockIdx.x * neighbours + (job.lanes_first ? thread / lanes : thread % neighbours);
  const bool works = slot < job.results && lane < lanes;

  Walker walker;
  walker.total = identity();
  i64 result = 0;
  if (works) {
    const i64 group = GROUPED ? slot / job.outputs : 0;
    EACH(a, ARRAYS) walker.origin.at[a] = job.arrays[a];
    result = group * job.outputs + locate(walker.origin, job.result_axes, slot - group * job.outputs);
    EACH(g, GIVENS) walker.givens.at[g] = ((const double*)job.arrays[ARRAYS + g])[result];
    if (job.gathers) {
      for (i64 part = lane; part < job.splits; part += lanes) merge_into(walker.total, job.partials[slot * job.splits + part]);
    } else if (job.samples) {
      const i64 first = GROUPED ? job.starts[group] : 0, stop = GROUPED ? job.starts[group + 1] : job.samples;
      walker.walk(job, first + (i64)blockIdx.y * lanes + lane, stop, job.splits * lanes);
    }
  }
  merge_lanes(walker.total, lane, lanes, job.lanes_first ? 1 : neighbours);
  if (!works || lane) return;
  if (job.splits > 1 && !job.gathers) {
    job.partials[slot * job.splits + blockIdx.y] = walker.total;
    return;
  }
  finish(job, walker.givens, walker.total, result);
}
