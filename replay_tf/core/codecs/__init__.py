"""One module for each codec, the choice among them, and how compressed frames travel."""
