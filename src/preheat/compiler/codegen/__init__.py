"""Turns scheduled kernels into code."""
