"""What a step looks like: nests, array specs, and the layout of a row."""
