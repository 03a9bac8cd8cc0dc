"""Steps as rows: their streams and episodes, and their way into the store."""
