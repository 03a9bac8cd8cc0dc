"""One class for each view, which says where its items start and what they hold."""
