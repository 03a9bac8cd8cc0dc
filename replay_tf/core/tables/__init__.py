"""Reverb's tables, whose items are spans of shared steps and may leave in any order."""
