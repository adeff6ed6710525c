"""Seeded random models, each with a few calls of different sizes. docs/testing.md has the command.

Every tensor holds whole numbers that its type represents exactly, so results do not depend on the
order of a sum or on where a value is rounded. Operators that do round come only at the outputs.
"""
