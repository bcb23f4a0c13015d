"""Every speed and memory target, met or missed: `python -m benchmarks.targets`."""
