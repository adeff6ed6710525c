"""Chooses each kernel's configuration: by rule, from stored results, or by a search."""
