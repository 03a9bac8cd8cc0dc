"""Reads gin configs as people save and type them, and says in one line what is wrong with one."""

import ast
import contextlib
import dataclasses
import importlib
import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gin

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.training.settings import Settings

_MAX_BYTES, _MAX_INCLUDES = 1 << 20, 16
# A string is matched, as group 1, so that a # inside it is not taken for a comment.
_STRING_OR_COMMENT = re.compile(r"""('(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")|#.*""")
_INCLUDE = re.compile(r"""\s*include\s+(['"])(.+?)\1\s*(#.*)?""")
_BINDING = re.compile(r"\s*([\w./]+\.\w+)\s*=(?!=)\s*(.*)")
_MACRO = re.compile(r"\s*(\w+)\s*=")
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
_offered: dict[str, tuple[str, str]] = {}  # By alias: where a text is from, and the text.


def shipped_configs() -> dict[str, Path]:
    try:
        folder = Path(next(iter(importlib.import_module("replay_tf.configs").__path__)))
    except ModuleNotFoundError:  # A checkout that is on the path without being installed.
        folder = Path(__file__).parents[2] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.gin"))}


def load_settings(config: str, bindings: Iterable[str] = ()) -> Settings:
    """From a shipped config's name or a file's path, and then `bindings`."""
    gin.clear_config()
    try:
        gin.parse_config_file(_offer_file(_found(config), depth=0))
        for binding in bindings:
            where = f"--gin_param={binding}".replace("\n", " ")
            if (macro := _MACRO.match(binding)) and macro[1].islower():
                raise _unknown(where, macro[1])
            gin.parse_config_file(_offer([_quoted(binding.translate(_TYPOGRAPHY))], where))
        gin.finalize()  # Checks that every macro has a value.
        groups = {name: make() for name, make in _GROUPS.items()}
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(str(error).strip().partition("\n")[0]) from None
    finally:
        _offered.clear()
        gin.clear_config()
    # gin makes subclasses, which could not be sent to an actor process.
    return Settings(**{name: _KINDS[name](**vars(group)) for name, group in groups.items()})


def _found(name: str, folder: str = "") -> str:
    path, shipped = paths.locate(name, folder), shipped_configs()
    for candidate in (path, f"{path}.gin"):
        if paths.is_file(candidate):
            return candidate
    if own := shipped.get(name.removesuffix(".gin")):
        return paths.locate(own)
    parent = paths.parent(path)
    siblings = paths.names_in(parent) if Path(name).parent.name and paths.is_folder(parent) else []
    neighbours = [paths.join(parent, other) for other in siblings if other.endswith(".gin")]
    raise InvalidArgumentError(
        f"there is no config {name!r}; did you mean {nearest(name, [*shipped, *neighbours])!r}?"
    )


def _offer_file(path: str, depth: int) -> str:
    data = paths.read_bytes(path, _MAX_BYTES + 1)
    if depth > _MAX_INCLUDES or len(data) > _MAX_BYTES:
        raise InvalidArgumentError(f"{path} includes itself, or is too large to be a gin config")
    text = _decoded(data, path)
    if not text.strip():
        raise InvalidArgumentError(f"{path} is empty")
    lines = text.split("\n")
    for number, line in enumerate(lines):
        if included := _INCLUDE.fullmatch(line):
            alias = _offer_file(_found(included[2], paths.parent(path)), depth + 1)
            lines[number] = f"include '{alias}'"
        elif (macro := _MACRO.match(line)) and f"%{macro[1]}" not in text:
            if any(binding.endswith(f".{macro[1]}") for binding in _BINDINGS):
                raise _unknown(path, macro[1])
    return _offer(lines, path)


def _decoded(data: bytes, path: str) -> str:
    """Returns the text of a UTF-8 file. Only its comments may be in another encoding."""
    text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", errors="replace"))
    text = text.translate(_TYPOGRAPHY)
    without_comments = _STRING_OR_COMMENT.sub(r"\1", text)
    for number, line in enumerate(without_comments.split("\n"), start=1):
        if "\N{REPLACEMENT CHARACTER}" in line or "\0" in line:  # UTF-16 is full of zero bytes.
            raise InvalidArgumentError(
                f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8"
            )
    return text


def _offer(lines: list[str], where: str) -> str:
    """Returns the alias under which gin can read the lines."""
    for number, line in enumerate(lines):
        if binding := _BINDING.match(line):
            lines[number] = line.lstrip()
            if binding[1] not in _BINDINGS:
                raise _unknown(where, binding[1])
    # gin's own readers come first: they would open a real path, and log an unknown package.
    alias = f"replay_tf/<config {len(_offered)}>"
    _offered[alias] = where, "\n".join(lines).rstrip("\x1a\n") + "\n"
    return alias


@gin.config.register_file_reader(_offered.__contains__)
@contextlib.contextmanager
def _read_offered(alias: str) -> Iterator[io.StringIO]:
    where, text = _offered[alias]
    try:
        yield io.StringIO(text)
    except InvalidArgumentError:  # From an included file, which it names.
        raise
    except SyntaxError as error:
        text = (error.text or "").strip()[:100]  # A binary file's line can be very long.
        raise InvalidArgumentError(
            f"{where}, line {error.lineno}: cannot read {text!r}; write group.setting = value, "
            "with quotes around text"
        ) from None
    except (ValueError, ImportError, OSError, TypeError, tokenize.TokenError) as error:
        raise InvalidArgumentError(f"{where}: {error}") from None


def _unknown(where: str, name: str) -> InvalidArgumentError:
    choices = [binding for binding in _BINDINGS if binding.endswith(f".{name}")] or _BINDINGS
    return InvalidArgumentError(
        f"{where}: there is no setting {name!r}; did you mean {nearest(name, choices)!r}?"
    )


def _quoted(binding: str) -> str:
    """Puts back the quotes that a shell takes off `environment.game='pong'`."""
    parts = _BINDING.fullmatch(binding)
    if parts and re.fullmatch(r"[\w/:.~-]+", value := parts[2].strip()):
        if value.lower() in ("true", "false", "none") and parts[1] != "replay.codec":
            return f"{parts[1]} = {value.title()}"
        try:
            ast.literal_eval(value)
        except (ValueError, SyntaxError):
            return f"{parts[1]} = {value!r}"
    return binding
