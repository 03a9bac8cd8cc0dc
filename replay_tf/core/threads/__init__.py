"""Locks, the gate between Python and the native ops, and helper threads."""
