"""Collectives across GPUs."""
