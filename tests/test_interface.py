"""The public names are their own reference: documented, typed, and with examples that run."""

import doctest
import fnmatch
import inspect
import re
import sys
from pathlib import Path

import pytest

import replay_tf
from replay_tf import reverb
from tests.helpers import ROOT

REVERB_MODULES = ["checkpointers", "rate_limiters", "selectors"]
WITH_EXAMPLES = """
    ActorHub Chunk Collector Episode GymnasiumWriter Hindsight Mixture MonteCarlo NStep Prioritized
    RateLimiter ReplayBuffer ReplayBuffer.add_batch ReplayBuffer.as_dataset ReplayBuffer.extend
    ReplayBuffer.sample ReplayBuffer.save ReplayBuffer.update_priorities Sequence VectorWriter
    Window export_dataset reverb.Server
""".split()


def exported():
    """Yields each public class and function that can be loaded here, with its name."""
    for name in dir(replay_tf):
        value = getattr(replay_tf, name)
        if not name.startswith("_") and (inspect.isclass(value) or inspect.isfunction(value)):
            yield name, value
    yield "reverb.install", reverb.install
    for name in reverb.__getattr__("__all__"):
        yield f"reverb.{name}", getattr(reverb, name)
    for module in REVERB_MODULES:
        names = reverb.__getattr__(module)
        for name in names.__all__:
            yield f"reverb.{module}.{name}", getattr(names, name)


def members_of(kind):
    """Yields the public methods and properties that a class has from our own code."""
    for name in dir(kind):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        member = vars(owner)[name]
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        is_public = not name.startswith("_") or name == "__call__"
        if is_public and owner.__module__.startswith("replay_tf") and inspect.isfunction(member):
            yield name, member


PUBLIC = dict(exported())
for class_name, kind in list(PUBLIC.items()):
    if inspect.isclass(kind) and not issubclass(kind, replay_tf.View):
        PUBLIC |= {f"{class_name}.{name}": member for name, member in members_of(kind)}


def parameters_of(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    has_own_init = inspect.isclass(value) and inspect.isfunction(value.__init__)
    listed = inspect.signature(value.__init__ if has_own_init else value).parameters.values()
    return [one for one in listed if one.name not in ("self", "cls")]


def section(value, *titles):
    pattern = rf"^(?:{'|'.join(titles)}):\n((?:    .*\n?|\n)+)"
    return "".join(re.findall(pattern, inspect.cleandoc(value.__doc__ or ""), re.MULTILINE))


def is_vague(parameter):
    """Tells whether a checker would accept anything for it. Two aliases stand for `Any`."""
    written = str(getattr(parameter.annotation, "__forward_arg__", parameter.annotation))
    vague = {"Any", "typing.Any", "object", "Steps", "ArrayOrTensor", str(parameter.empty)}
    return not vague.isdisjoint(written.split(" | "))


@pytest.mark.parametrize("name", PUBLIC)
def test_it_is_documented(name):
    value = PUBLIC[name]
    assert re.match(r"[A-Z`].*\.$", inspect.cleandoc(value.__doc__ or "").partition("\n")[0])
    explained = re.findall(r"^    \**(\w+):", section(value, "Args", "Attributes"), re.MULTILINE)
    parameters = [parameter.name for parameter in parameters_of(value)]
    assert set(parameters) <= set(explained)
    if inspect.isfunction(value):
        assert explained == parameters
    is_property = isinstance(
        getattr(PUBLIC.get(name.rpartition(".")[0]), name.split(".")[-1], 0), property
    )
    if inspect.isfunction(value) and not is_property:
        gives_something = inspect.signature(value).return_annotation not in (None, "None")
        assert bool(section(value, "Returns", "Yields")) == gives_something


def is_passed_on(parameter):
    """Tells the `*args` and `**kwargs` that go to TensorFlow, which has no types."""
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return is_variadic and parameter.annotation == "object"


def is_result(value):
    """Tells the tuples that buffers return, whose fields depend on the data spec and the call."""
    return inspect.isclass(value) and issubclass(value, tuple)


@pytest.mark.parametrize("name", [name for name in PUBLIC if not is_result(PUBLIC[name])])
def test_its_parameters_have_real_types(name):
    named = [one for one in parameters_of(PUBLIC[name]) if not is_passed_on(one)]
    assert not [parameter.name for parameter in named if is_vague(parameter)]


@pytest.mark.parametrize("name", PUBLIC)
def test_ruff_holds_its_module_to_the_rules_for_public_code(name):
    settings = (ROOT / "pyproject.toml").read_text("utf-8")
    listed = re.search(r'^"!replay_tf/{(.*?)}\.py"', settings, re.MULTILINE)[1].split(",")
    file = Path(sys.modules[PUBLIC[name].__module__].__file__)
    module = file.relative_to(ROOT / "replay_tf").with_suffix("").as_posix()
    assert any(fnmatch.fnmatch(module, pattern) for pattern in listed)


@pytest.mark.parametrize(
    "name",
    [name for name in PUBLIC if name in WITH_EXAMPLES or ">>>" in (PUBLIC[name].__doc__ or "")],
)
def test_its_example_runs(name, tmp_path, monkeypatch):
    """An example may use `np`, `tf` and `replay_tf` without importing them."""
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("import numpy as np, tensorflow as tf, replay_tf", names)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed


def test_the_main_names_are_all_found():
    assert set(WITH_EXAMPLES) <= set(PUBLIC)
