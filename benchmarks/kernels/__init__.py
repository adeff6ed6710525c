"""Per-kernel profiles, and how well the rules choose configurations."""
