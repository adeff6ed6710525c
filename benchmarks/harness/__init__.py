"""What the benchmarks share: processes, timing, the sides that are compared, and reports."""
