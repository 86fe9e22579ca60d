"""Timings and accuracy figures. Each module is a command: `python -m benchmarks.NAME --help`."""
