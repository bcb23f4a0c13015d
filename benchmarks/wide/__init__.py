"""Seeded cases across metrics, interfaces and inputs, worst first: `python -m benchmarks.wide`."""
