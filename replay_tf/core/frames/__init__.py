"""The frame store: each distinct frame once, with its index and its pages."""
