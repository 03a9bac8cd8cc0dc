"""Parses one command's flags, apart from those that libraries define globally."""

from absl import flags

from replay_tf.core.errors import nearest


def parse(
    values: flags.FlagValues, arguments: list[str], usage: str, positional: int = 0
) -> list[str] | None:
    """Returns the positional arguments, or None after printing the help that was asked for."""
    if {"-h", "--help"}.intersection(arguments):
        print(usage.strip(), end="\n\n")
        for name in values:
            default = (
                "" if values[name].default in (None, [], False) else f" ({values[name].default})"
            )
            print(f"  --{name:14}{values[name].help}{default}")
        return None
    try:
        rest = values(["replay-tf", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        meant = nearest(error.flagname, values)
        raise flags.Error(f"unknown flag --{error.flagname}; did you mean --{meant}?") from None
    if len(rest) != positional:
        raise flags.Error(f"expected {positional} argument(s) besides flags; got {rest}")
    return rest
