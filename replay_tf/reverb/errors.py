"""The errors that a program catches by Reverb's names."""

from replay_tf.core.errors import ReplayError, ReplayTimeoutError


class ReverbError(ReplayError):
    """The base of the errors that only this stand-in raises.

    Bad arguments and steps raise the rest of the library's errors, which are `ValueError`s.
    """


class DeadlineExceededError(ReverbError, ReplayTimeoutError):
    """A wait for a rate limiter or a server ran out. The message says what was lacking.

    Unlike in Reverb, a wait without a timeout ends in this too, after a day.
    """


class MisuseError(ReverbError, RuntimeError):
    """A writer was used before its first step, or after it was closed."""
