"""Reads gin configs as people save and type them, and says in one line what is wrong with one."""

import ast
import dataclasses
import importlib
import re
import tokenize
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gin

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.training.settings import Settings

_MAX_BYTES = 1 << 20
_MAX_INCLUDE_DEPTH = 16
# A string is matched, as group 1, so that a # inside it is not taken for a comment.
_STRING_OR_COMMENT = re.compile(r"""('(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")|#.*""")
_INCLUDE = re.compile(r"""\s*include\s+(['"])(.+?)\1\s*(#.*)?""")
_BINDING = re.compile(r"\s*([\w./]+\.\w+)\s*=(?!=)\s*(.*)")
_MACRO = re.compile(r"\s*(\w+)\s*=")
# Word processors put curly quotes and non-breaking spaces in place of plain ones.
_TYPOGRAPHY = str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\xa0": " "}
)

_GROUP_CLASSES: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Settings)}
_CONFIGURABLES = {
    name: gin.external_configurable(group, name, module="replay_tf.training")
    for name, group in _GROUP_CLASSES.items()
}
_SETTING_NAMES = [
    f"{name}.{field.name}"
    for name, group in _GROUP_CLASSES.items()
    for field in dataclasses.fields(group)
]


def shipped_configs() -> dict[str, Path]:
    """Returns the file of each config that comes with the package, by its name."""
    try:
        folder = Path(next(iter(importlib.import_module("replay_tf.configs").__path__)))
    except ModuleNotFoundError:  # This is a checkout that is on the path without being installed.
        folder = Path(__file__).parents[2] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.gin"))}


def load_settings(config: str, bindings: Iterable[str] = ()) -> Settings:
    """Reads a shipped config by its name or a file by its path, and then applies `bindings`."""
    gin.clear_config()
    try:
        _parse_file(_find_config(config), depth=0)
        for binding in bindings:
            origin = f"--gin_param={binding}".replace("\n", " ")
            macro = _MACRO.match(binding)
            if macro and macro[1].islower():  # It is more likely a setting without its group.
                raise _unknown_setting(origin, macro[1])
            _parse_lines([_with_quotes(binding.translate(_TYPOGRAPHY))], origin)
        gin.finalize()  # This checks that every macro has a value.
        # gin makes subclasses, which could not be sent to an actor process, so they are copied.
        groups = {
            name: _GROUP_CLASSES[name](**vars(make())) for name, make in _CONFIGURABLES.items()
        }
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(str(error).strip().partition("\n")[0]) from None
    finally:
        gin.clear_config()
    return Settings(**groups)


def _find_config(name: str, folder: str = "") -> str:
    """Returns the path of a file, with or without its .gin, or else of a shipped config."""
    path = paths.locate(name, folder)
    for candidate in (path, f"{path}.gin"):
        if paths.is_file(candidate):
            return candidate
    shipped = shipped_configs()
    if shipped_path := shipped.get(name.removesuffix(".gin")):
        return paths.locate(shipped_path)
    parent = paths.parent(path)
    siblings = paths.names_in(parent) if Path(name).parent.name and paths.is_folder(parent) else []
    neighbours = [paths.join(parent, other) for other in siblings if other.endswith(".gin")]
    raise InvalidArgumentError(
        f"there is no config {name!r}; did you mean {nearest(name, [*shipped, *neighbours])!r}?"
    )


def _parse_file(path: str, depth: int) -> None:
    """Passes a file to gin, and follows its includes, which gin would look for elsewhere."""
    data = paths.read_bytes(path, _MAX_BYTES + 1)
    if depth > _MAX_INCLUDE_DEPTH or len(data) > _MAX_BYTES:
        raise InvalidArgumentError(f"{path} includes itself, or is too large to be a gin config")
    text = _decode(data, path)
    if not text.strip():
        raise InvalidArgumentError(f"{path} is empty")
    lines = text.split("\n")
    for number, line in enumerate(lines):
        macro = _MACRO.match(line)
        if included := _INCLUDE.fullmatch(line):
            _parse_lines(lines[:number], path)
            _parse_file(_find_config(included[2], paths.parent(path)), depth + 1)
            # What has been parsed becomes blank, so that later lines keep their numbers.
            lines[: number + 1] = [""] * (number + 1)
        elif macro and f"%{macro[1]}" not in text and _settings_named(macro[1]):
            raise _unknown_setting(path, macro[1])
    _parse_lines(lines, path)


def _decode(data: bytes, path: str) -> str:
    """Returns the text of a UTF-8 file. Only its comments may be in another encoding."""
    text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", errors="replace")).translate(_TYPOGRAPHY)
    without_comments = _STRING_OR_COMMENT.sub(r"\1", text)
    for number, line in enumerate(without_comments.split("\n"), start=1):
        if "\N{REPLACEMENT CHARACTER}" in line or "\0" in line:  # UTF-16 is full of zero bytes.
            raise InvalidArgumentError(
                f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8"
            )
    return text


def _parse_lines(lines: list[str], origin: str) -> None:
    """Passes lines to gin. An error names their `origin`, which is a file or a flag."""
    for binding in filter(None, map(_BINDING.match, lines)):
        if binding[1] not in _SETTING_NAMES:
            raise _unknown_setting(origin, binding[1])
    text = "\n".join(line.lstrip() if _BINDING.match(line) else line for line in lines)
    try:
        gin.parse_config(text.rstrip("\x1a\n") + "\n")  # Old editors end a file with Ctrl-Z.
    except SyntaxError as error:
        line = (error.text or "").strip()[:100]  # A binary file's line can be very long.
        raise InvalidArgumentError(
            f"{origin}, line {error.lineno}: cannot read {line!r}; write group.setting = value, "
            "with quotes around text"
        ) from None
    except (ValueError, ImportError, OSError, TypeError, tokenize.TokenError) as error:
        raise InvalidArgumentError(f"{origin}: {error}") from None


def _settings_named(name: str) -> list[str]:
    """Returns the settings that have this name within their group."""
    return [setting for setting in _SETTING_NAMES if setting.endswith(f".{name}")]


def _unknown_setting(origin: str, name: str) -> InvalidArgumentError:
    meant = nearest(name, _settings_named(name) or _SETTING_NAMES)
    return InvalidArgumentError(f"{origin}: there is no setting {name!r}; did you mean {meant!r}?")


def _with_quotes(binding: str) -> str:
    """Puts back the quotes that a shell takes off `environment.game='pong'`."""
    parts = _BINDING.fullmatch(binding)
    if not parts or not re.fullmatch(r"[\w/:.~-]+", parts[2].strip()):
        return binding
    name, value = map(str.strip, parts.groups())
    if value.lower() in ("true", "false", "none") and name != "replay.codec":
        return f"{name} = {value.title()}"
    try:
        ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return f"{name} = {value!r}"
    return binding
