"""Turns the conditions of `replay-tf import --where`, such as `sum(reward)>0`, into a filter."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import flags

from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.core.spec.nests import Nest
from replay_tf.core.steps.rows import LAST

_LENGTH = "length"
_SUMMARIES: dict[str, Callable[[np.ndarray], Any]] = {
    "first": operator.itemgetter(0),
    "last": operator.itemgetter(-1),
    "min": np.min,
    "max": np.max,
    "sum": np.sum,
    "mean": np.mean,
}
_SUMMARIES_OF_TEXT = None, "first", "last"
_NUMBER_TESTS = {
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_TEXT_TESTS: dict[str, Callable[[str, str], bool]] = {
    "==": operator.eq,
    "~": lambda text, part: part.casefold() in text.casefold(),
}
_OPPOSITES = {"!=": "==", "!~": "~"}
_CONDITION = re.compile(
    r"\s*((?P<summary>\w+)\((?P<inner>[^()]+)\)|(?P<path>[^()=!<>~]+?))"
    r"\s*(?P<test>==|!=|<=|>=|<|>|!~|~)(?P<value>.*)",
    re.DOTALL,
)


class Condition:
    """One comparison, which an episode meets if any of its values does. Nothing in it is run.

    With `!=` and `!~`, an episode meets it if none of its values is equal or has that text.
    """

    def __init__(self, text: str) -> None:
        parts = _CONDITION.fullmatch(text)
        if not parts or parts["summary"] not in (None, *_SUMMARIES):
            raise flags.Error(
                "--where must be like 'policy_info/success==1', 'sum(reward)>0', 'length>=20' or "
                f"'policy_info/task~drawer', with one of {', '.join(_SUMMARIES)}; got {text!r}"
            )
        self._text = text
        self._summary = parts["summary"]
        self._path = (parts["inner"] or parts["path"]).strip()
        self._is_negated = parts["test"] in _OPPOSITES
        self._test = _OPPOSITES.get(parts["test"], parts["test"])
        self._value = re.sub(r"""^(["'])(.*)\1$""", r"\2", parts["value"].strip())

    def is_met(self, leaves: dict[str, np.ndarray]) -> bool:
        """Tells whether the episode with these leaves, by path, meets the condition."""
        if self._path not in leaves:
            raise self._error(
                f"the dataset has no field {self._path!r} besides its images; "
                f"did you mean {nearest(self._path, leaves)!r}?"
            )
        values = leaves[self._path]
        is_any = self._has_text(values) if values.dtype == object else self._has_number(values)
        return is_any != self._is_negated

    def _has_text(self, values: np.ndarray) -> bool:
        if self._test not in _TEXT_TESTS or self._summary not in _SUMMARIES_OF_TEXT:
            raise self._error(f"{self._path} is text, which takes only ==, !=, ~ and !~")
        texts = (one.decode(errors="replace") for one in set(self._summarised(values).flat))
        return any(_TEXT_TESTS[self._test](text, self._value) for text in texts)

    def _has_number(self, values: np.ndarray) -> bool:
        if self._test not in _NUMBER_TESTS:
            raise self._error(f"{self._path} is numbers, and ~ is for text")
        return bool(_NUMBER_TESTS[self._test](self._summarised(values), self._number()).any())

    def _summarised(self, values: np.ndarray) -> np.ndarray:
        """Returns an array even for one number, which NumPy then compares at its own precision."""
        if not (self._summary and values.size):
            return values
        dtype = object if values.dtype == object else None
        return np.array(_SUMMARIES[self._summary](values), dtype, ndmin=1)

    def _number(self) -> float:
        text = {"true": "1", "false": "0"}.get(self._value.lower(), self._value)
        try:  # A float could not hold every digit of a long id.
            return int(text) if text.lstrip("-").isdigit() else float(text)
        except ValueError:
            raise self._error(f"{self._path} is numbers, and {text!r} is none") from None

    def _error(self, cause: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"--where {self._text!r}: {cause}")


def make_filter(texts: Sequence[str]) -> Callable[[Any], bool]:
    """Returns a `where` for `load_dataset` that keeps the episodes which meet every condition."""
    conditions = [Condition(text) for text in texts]

    def meets_all(episode: Any) -> bool:
        arrays: list[np.ndarray] = []
        leaves = dict(zip(Nest.of(episode, arrays).paths(), arrays))
        if leaves["step_type"].flat[-1] == LAST:  # Its action and reward are mostly padding.
            for path, values in leaves.items():
                is_outcome = path.partition("/")[0] in ("action", "reward")
                if is_outcome and len(values) > 1 and not np.any(values[-1]):
                    leaves[path] = values[:-1]
        leaves[_LENGTH] = np.array([len(leaves["step_type"])])
        return all([condition.is_met(leaves) for condition in conditions])  # Each is checked.

    return meets_all
