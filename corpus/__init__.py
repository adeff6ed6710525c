"""Real models with seeded inputs, built on demand: `python -m corpus [NAME...]`."""
