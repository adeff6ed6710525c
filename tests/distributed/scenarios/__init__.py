"""Checks that run inside MPI's ranks. `tests.support.ranks` starts them."""
