"""The `replay-tf` command: argument parsing and printing only."""
