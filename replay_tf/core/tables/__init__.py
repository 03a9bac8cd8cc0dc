"""Tables of items, which are spans of steps that may leave in any order."""
