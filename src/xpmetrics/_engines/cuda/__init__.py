"""The fused engine for CUDA memory: one kernel per program, compiled by NVRTC."""
