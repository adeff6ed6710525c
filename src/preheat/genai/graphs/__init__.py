"""The graphs that generation compiles. They import the compiler, so a warm start never does."""
