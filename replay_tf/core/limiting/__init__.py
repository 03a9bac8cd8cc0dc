"""Rate limiting, which keeps sampling and adding in step with each other."""
