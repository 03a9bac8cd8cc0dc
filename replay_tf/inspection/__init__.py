"""Describes a saved buffer, in figures and in pictures."""
