"""Fuzzes the readers of what users bring. docs/security.md has the command."""
