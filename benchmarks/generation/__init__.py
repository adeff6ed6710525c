"""Prefill and decode of language models."""
