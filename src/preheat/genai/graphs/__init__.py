"""The decoder's and sampler's graphs. They import the compiler, so a warm start skips them."""
