// What the CUDA source needs in order to build for the host. cuda_host.cpp runs it.
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Index { unsigned x, y; };
extern Index threadIdx, blockIdx;
void __syncthreads();

#define UNARY(name) extern "C" double name(double) noexcept;
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin)
UNARY(acos) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
extern "C" double pow(double, double) noexcept;
extern "C" double atan2(double, double) noexcept;
extern "C" double copysign(double, double) noexcept;
extern "C" double fma(double, double, double) noexcept;

inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline double from_float32(float x) { return x; }
inline double from_float16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
inline float to_float32(double x) { return x; }
