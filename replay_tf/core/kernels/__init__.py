"""Compiled code that several parts share. It trusts its arguments: its callers do the checking."""
