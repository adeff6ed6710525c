"""Time to a first result, and compile time."""
