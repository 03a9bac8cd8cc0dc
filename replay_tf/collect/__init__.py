"""From environments to stored steps, in this process."""
