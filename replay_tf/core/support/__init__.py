"""What knows nothing of replay: limits, locks, memory, files and saved parts."""
