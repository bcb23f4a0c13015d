"""The fused engine for host memory: one vector loop per program, compiled by LLVM."""
