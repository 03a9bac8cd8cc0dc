"""The snapshot format, which docs/checkpoints.md describes."""
