"""Namedtuple classes of other packages, loaded on demand so that the core never imports them."""

from collections.abc import Callable, Mapping

_loaders: dict[str, Callable[[], Mapping[str, type]]] = {}


def register(package: str, loader: Callable[[], Mapping[str, type]]) -> None:
    _loaders[package] = loader


def find(package: str, name: str) -> type | None:
    """The class of that name, if its package is registered and installed."""
    if package not in _loaders:
        return None
    try:
        return _loaders[package]().get(name)
    except ImportError:
        return None
