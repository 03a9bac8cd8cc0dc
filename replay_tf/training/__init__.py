"""Environments and the reference training loops that the gin configs drive."""
