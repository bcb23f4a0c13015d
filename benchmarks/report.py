"""Markdown tables, and the machine and versions that produced them."""

import importlib.metadata
import os
import platform
from pathlib import Path

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
LIBRARIES = [
    "xpmetrics", "numpy", "llvmlite", "torch", "cupy", "jax", "dask", "pandas", "polars",
    "scikit-learn", "scipy", "torchmetrics", "torcheval", "permetrics", "HydroErr",
]  # fmt: skip


def duration(seconds):
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{digits(seconds / size)} {unit}"


def digits(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_table(header, rows):
    """Rows appear as they are measured."""
    print_row(header)
    print_row(["---"] * len(header))
    for row in rows:
        print_row(row)
    print()


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def version_of(library):
    names = [library, "cupy-cuda13x", "cupy-cuda12x"] if library == "cupy" else [library]
    found = (each.version for name in names for each in importlib.metadata.distributions(name=name))
    return next(found, "absent")


def environment():
    import torch

    hardware = f"{processor()}, {CORES} cores (torch uses {torch.get_num_threads()})"
    if torch.cuda.is_available():
        hardware += f", {torch.cuda.get_device_name()}"
    versions = ", ".join(f"{library} {version_of(library)}" for library in LIBRARIES)
    return f"{hardware}. {platform.system()}, Python {platform.python_version()}, {versions}."
