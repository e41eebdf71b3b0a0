"""Benchmarks rubricd against a baseline script. Run `python -m benchmarks`."""
