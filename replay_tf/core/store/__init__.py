"""Where steps are kept: rows in a step table, and each distinct frame once in a frame store."""
