"""Latency and accuracy of `InferenceSession`."""
