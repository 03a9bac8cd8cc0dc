"""Lets a drop-in obey the gin bindings that a config makes for its original."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import gin

_Target = TypeVar("_Target")


def configurable_like(*originals: Callable) -> Callable[[_Target], _Target]:
    """Makes a class or method configurable under `replay_tf` and its own name.

    An argument that is neither passed nor bound there comes from the last of `originals` that
    has a binding for it.
    """

    def decorate(target: Any) -> Any:
        module = ".".join(["replay_tf", *target.__qualname__.split(".")[:-1]])
        # The drop-ins load on first use, which may well be after the config was finalized.
        with gin.unlock_config():
            ours = gin.configurable(target.__name__, module=module)(target)
        if not inspect.isclass(ours):
            return _inheriting(ours, ours, originals)
        ours.__init__ = _inheriting(ours.__init__, ours, originals)  # type: ignore[misc]
        return ours

    return decorate


def _inheriting(function: Callable, ours: Callable, originals: tuple[Callable, ...]) -> Callable:
    """Wraps a method so that the originals' bindings fill the arguments that `ours` leaves open."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: object, **keywords: object) -> object:
        inherited = {name: value for one in originals for name, value in _bindings(one).items()}
        if not inherited:
            return function(*arguments, **keywords)
        given = signature.bind_partial(*arguments, **keywords).arguments
        for name in inherited.keys() - _bindings(ours).keys():
            if given.get(name, gin.REQUIRED) is gin.REQUIRED:
                given[name] = copy.deepcopy(inherited[name])  # That evaluates gin's references.
        return function(given.pop("self"), **given)

    return call


def _bindings(configurable: Callable) -> dict[str, Any]:
    try:
        return gin.get_bindings(configurable, resolve_references=False)
    except ValueError:  # TF-Agents' Python buffers are known to gin only if a program says so.
        return {}
