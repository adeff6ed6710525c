"""What each primitive computes, in NumPy. Kernels and rewrites are checked against this."""
