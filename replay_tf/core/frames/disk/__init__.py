"""Pages as files, for a buffer with a `directory`."""
