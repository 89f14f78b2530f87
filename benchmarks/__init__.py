"""Benchmarks. `docs/speed.md` gives their methods and results."""
