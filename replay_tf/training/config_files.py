"""Reads gin configs as people save and type them, and says in one line what is wrong with one."""

import ast
import codecs
import dataclasses
import importlib
import re
import tokenize
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gin

from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.core.support.file_system import Location, locate
from replay_tf.training.settings import Settings

_MAX_BYTES, _MAX_INCLUDES = 1 << 20, 16
_INCLUDE = re.compile(r"""\s*include\s+(['"])(.+?)\1\s*(#.*)?""")
_BINDING = re.compile(r"\s*([\w./]+\.\w+)\s*=(?!=)\s*(.*)")
_MACRO = re.compile(r"^\s*(\w+)\s*=", re.MULTILINE)
_TYPOGRAPHY = str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\xa0": " "}
)

_KINDS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Settings)}
_GROUPS = {
    name: gin.external_configurable(kind, name, module="replay_tf.training")
    for name, kind in _KINDS.items()
}
_BINDINGS = [
    f"{name}.{field.name}" for name, kind in _KINDS.items() for field in dataclasses.fields(kind)
]


def shipped_configs() -> dict[str, Path]:
    try:
        folder = Path(next(iter(importlib.import_module("replay_tf.configs").__path__)))
    except ModuleNotFoundError:  # A checkout that is on the path without being installed.
        folder = Path(__file__).parents[2] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.gin"))}


def load_settings(config: str, bindings: Iterable[str] = ()) -> Settings:
    """From a shipped config's name or a file's path, and then `bindings`."""
    gin.clear_config()
    _parse_file(_found(config), depth=0)
    for binding in bindings:
        if (macro := _MACRO.match(binding)) and macro[1].islower():
            raise _unknown(f"--gin_param={binding}", macro[1])
        _parse([_quoted(binding.translate(_TYPOGRAPHY))], f"--gin_param={binding}")
    try:
        gin.finalize()  # Checks that every macro has a value.
        groups = {name: make() for name, make in _GROUPS.items()}
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(_first_line(error)) from None
    finally:
        gin.clear_config()
    # gin makes subclasses, which could not be sent to an actor process.
    return Settings(**{name: _KINDS[name](**vars(group)) for name, group in groups.items()})


def _found(name: str, folder: Location | None = None) -> Location:
    path, shipped = locate(name, folder), shipped_configs()
    for candidate in (path, path.with_ending(".gin")):
        if candidate.is_file():
            return candidate
    if own := shipped.get(name.removesuffix(".gin")):
        return locate(own)
    siblings = path.parent.children() if Path(name).parent.name and path.parent.is_folder() else []
    neighbours = [other.path for other in siblings if other.name.endswith(".gin")]
    raise InvalidArgumentError(
        f"there is no config {name!r}; did you mean {nearest(name, [*shipped, *neighbours])!r}?"
    )


def _parse_file(path: Location, depth: int) -> None:
    data = path.read_bytes(_MAX_BYTES + 1)
    if depth > _MAX_INCLUDES or len(data) > _MAX_BYTES:
        raise InvalidArgumentError(f"{path} includes itself, or is too large to be a gin config")
    text = _decoded(data).translate(_TYPOGRAPHY)
    for name in _MACRO.findall("\n".join(text.splitlines())):
        if any(binding.endswith(f".{name}") for binding in _BINDINGS) and f"%{name}" not in text:
            raise _unknown(str(path), name)
    if not text.strip():
        raise InvalidArgumentError(f"{path} is empty")
    lines = text.splitlines()
    pending: list[str] = []
    for number, line in enumerate(lines):
        if included := _INCLUDE.fullmatch(line):
            _parse(pending, str(path))
            _parse_file(_found(included[2], path.parent), depth + 1)
            pending = [""] * (number + 1)  # Keeps the line numbers of later errors.
        else:
            pending.append(line)
    _parse(pending, str(path))


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _parse(lines: list[str], where: str) -> None:
    for number, line in enumerate(lines):
        if binding := _BINDING.match(line):
            lines[number] = line.lstrip()
            if binding[1] not in _BINDINGS:
                raise _unknown(where, binding[1])
    try:
        gin.parse_config("\n".join(lines).rstrip("\x1a") + "\n")
    except SyntaxError as error:
        text = (error.text or "").strip()
        raise InvalidArgumentError(
            f"{where}, line {error.lineno}: cannot read {text!r}; write group.setting = value, "
            "with quotes around text"
        ) from None
    except (ValueError, ImportError, OSError, TypeError, tokenize.TokenError) as error:
        raise InvalidArgumentError(f"{where}: {_first_line(error)}") from None


def _unknown(where: str, name: str) -> InvalidArgumentError:
    choices = [binding for binding in _BINDINGS if binding.endswith(f".{name}")] or _BINDINGS
    return InvalidArgumentError(
        f"{where}: there is no setting {name!r}; did you mean {nearest(name, choices)!r}?"
    )


def _quoted(binding: str) -> str:
    """Puts back the quotes that a shell takes off `environment.game='pong'`."""
    parts = _BINDING.fullmatch(binding)
    if parts and re.fullmatch(r"[\w/:.-]+", value := parts[2].strip()):
        if value.lower() in ("true", "false", "none"):
            return f"{parts[1]} = {value.title()}"
        try:
            ast.literal_eval(value)
        except (ValueError, SyntaxError):
            return f"{parts[1]} = {value!r}"
    return binding


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
