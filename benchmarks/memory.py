"""The peak memory that a call takes beyond what was held before it."""

import ctypes
import gc
from pathlib import Path

import torch

PEAK_RESET = Path("/proc/self/clear_refs")


def can_measure(device):
    return device == "cuda" or PEAK_RESET.exists()


def extra_megabytes(call, device):
    """Resident memory on the host (Linux only), or torch's allocator on a GPU."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or the call could reuse freed pages unseen
    PEAK_RESET.write_text("5")
    before = resident_peak()
    call()
    return (resident_peak() - before) / 1e6


def resident_peak():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
