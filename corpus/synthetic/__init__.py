"""Models with seeded random weights, for benchmarks and tests that download nothing."""
