"""Collection that overlaps training: on a thread, in other processes, or on Ray."""
