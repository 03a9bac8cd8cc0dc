"""The `replay-tf` command. These modules only parse arguments and print."""
