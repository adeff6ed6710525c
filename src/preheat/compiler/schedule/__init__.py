"""Decides which values share a kernel, and how and where the rest are stored."""
