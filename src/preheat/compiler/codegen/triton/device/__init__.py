"""Triton functions that kernels call. `prelude` reads these files, and nothing imports them."""
