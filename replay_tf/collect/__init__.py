"""Code that turns an environment's resets and steps into stored steps, in this process."""
