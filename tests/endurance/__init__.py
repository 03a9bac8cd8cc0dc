"""Long trials and measurements of replay_tf alone. `make endurance` runs them."""
