"""What a check and a watch cost. Run `python -m benchmarks`; see docs/performance.md."""
