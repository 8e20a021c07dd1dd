"""Benchmarks, each driven by a file in configs/benchmarks. See docs/benchmarks.md."""
