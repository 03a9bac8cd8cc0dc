"""A buffer in shards on a Ray cluster."""
