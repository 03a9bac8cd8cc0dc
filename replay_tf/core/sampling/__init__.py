"""From stored steps to batches: views, samplers, their tables, and batch plans."""
