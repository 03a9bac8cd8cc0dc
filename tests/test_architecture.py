import ast
import graphlib
import re
import shutil
import sys
from importlib.util import find_spec, resolve_name

import pytest

import replay_tf
from replay_tf import reverb
from tests.helpers import ROOT, documented_names, episode, filled, run_python, trajectory_spec

CORE = "copies loading tables mixture acting buffer local_source interfaces seeding"
CORE += " resuming selecting state"
CORE += " options stats sampling limiting steps frames codecs spec snapshots"
CORE += " threads paths memory limits tf_agents_import tensorflow_libraries jit errors"
LAYERS = [
    *"cli benchmarks inspection training formats reverb actors agents collect tf".split(),
    *(f"core.{name}" for name in CORE.split()),
]
CORE_NEEDS = "replay_tf cramjam llvmlite loky ml_dtypes numba numpy tqdm xxhash zstandard".split()
WITHOUT_TF_AGENTS = {"tf", "collect", "actors", "reverb", "formats"}
# Each of these may use one more package, which is loaded only for those who need it.
EXCEPTIONS = {
    "collect.time_step_loop": "tf_agents",
    "core.codecs.jpeg.decoder": "tensorflow",
    "core.codecs.jpeg.staged": "PIL",
    "core.codecs.jpeg.stored": "tensorflow",
    "core.paths": "tensorflow",
    "core.tensorflow_libraries": "tensorflow",
    "core.tf_agents_import": "tf_agents",
}
# These work out what to import as they run: a command, a trial, a user's codec.
IMPORT_BY_VARIABLE = {
    "cli.main",
    "core.codecs.choice",
}

SOURCES = {
    ".".join(path.relative_to(ROOT / "replay_tf").with_suffix("").parts): path.read_text("utf-8")
    for path in (ROOT / "replay_tf").glob("*/**/*.py")
}
STUB = (ROOT / "replay_tf" / "__init__.pyi").read_text("utf-8")
MODULE_OF = {name: module for module, name in re.findall(r"from \.(\S+) import (\w+)", STUB)}


def imports_of(module, source):
    """The dotted names that it imports, reaches through `replay_tf`, or spells in a string."""
    tree, package = ast.parse(source), f"replay_tf.{module}".rpartition(".")[0]
    aliases = {"replay_tf"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            aliases |= {one.asname for one in node.names if one.name == "replay_tf"}
            yield from (one.name for one in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{one.name}" for one in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"replay_tf\.[\w.]+", str(node.value)):
            yield node.value
        elif isinstance(node, ast.Call) and re.search(
            "(import_module|__import__)$", ast.unparse(node.func)
        ):
            yield node.args[0].value if isinstance(node.args[0], ast.Constant) else "?"
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node).partition(".")[0] in aliases:
            yield f"replay_tf.{ast.unparse(node).partition('.')[2]}"


def module_of(name):
    """Which of the library's modules a dotted name is in, if any."""
    package, _, inside = name.partition(".")
    inside = MODULE_OF.get(inside.partition(".")[0], inside)
    while package == "replay_tf" and inside:
        for module in (inside, f"{inside}.__init__"):
            if module in SOURCES:
                return module
        inside = inside.rpartition(".")[0]
    return None


def rank(module):
    if module == "core.__init__":
        return len(LAYERS)
    [found] = (at for at, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))
    return found


def may_use(module, package):
    layer = module.partition(".")[0]
    if EXCEPTIONS.get(module) == package:
        return True
    if layer == "core":
        return package in CORE_NEEDS or package in sys.stdlib_module_names
    return package != "tf_agents" or layer not in WITHOUT_TF_AGENTS


def forbidden_imports(module, source):
    return {
        name
        for name in imports_of(module, source)
        if (name == "?" and module not in IMPORT_BY_VARIABLE)
        or name.endswith("*")
        or (name != "?" and not may_use(module, name.partition(".")[0]))
        or (module_of(name) and rank(module_of(name)) < rank(module))
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    modules = [module for module in SOURCES if rank(module) == LAYERS.index(layer)]
    assert modules
    for module in modules:
        assert not forbidden_imports(module, SOURCES[module]), module


@pytest.mark.parametrize(
    "line",
    [
        "import tensorflow.compat.v1",
        "from replay_tf.core.sampling import plans",
        "from replay_tf.core import buffer",
        "import keras",
        "from .. import options",
        "from replay_tf import *",
        "importlib.import_module('.tf.ops', 'replay_tf')",
        "from replay_tf import Window",
        "import replay_tf; replay_tf.ReplayBuffer",
        "import replay_tf as ours; ours.core.buffer.Buffer",
        "importlib.import_module('replay_tf.tf.ops')",
        "importlib.import_module(f'replay_tf.{name}')",
        "__import__('tf_agents')",
        "LATER = 'replay_tf.agents.learner'",
    ],
)
def test_each_way_to_import_upwards_is_seen(line):
    assert forbidden_imports("core.frames.pages", line)


def test_no_modules_import_each_other_in_a_circle():
    needs = {
        module: {module_of(name) for name in imports_of(module, source)} - {module}
        for module, source in SOURCES.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > len(SOURCES)


def test_no_module_reaches_into_a_core():
    insides = {"_state", "_stages", "_lock", "_write_lock", "_tables", "_encoder"}
    for module, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and node.attr in insides:
                is_ours = not ast.unparse(node).startswith("ffi.")  # LLVM's lock has that name.
                assert ast.unparse(node.value) == "self" or not is_ours, (module, ast.unparse(node))


def test_every_public_name_loads():
    for name, module in MODULE_OF.items():
        needs = {"agents": "tf_agents", "actors.ray": "ray"}
        if all(find_spec(needed) for start, needed in needs.items() if module.startswith(start)):
            assert getattr(replay_tf, name).__name__ == name


def test_the_reference_has_each_public_name_once_and_no_other():
    public = [*MODULE_OF, "reverb.install", "reverb.table.TableInfo"]
    for module in ["reverb", "reverb.checkpointers", "reverb.rate_limiters", "reverb.selectors"]:
        public += [f"{module}.{name}" for name in reverb._REVERB_MODULES[module].split()]
    pages = (ROOT / "docs" / "reference").glob("*.md")
    listed = [name.partition(".")[2] for page in pages for name in documented_names(page)]
    # Of a module, the reference shows only the docstring.
    modules = {"", *(module.removesuffix(".__init__") for module in SOURCES)}
    assert sorted(name for name in listed if name not in modules) == sorted(public)


def test_the_classes_that_users_are_handed_are_public():
    buffer = filled(replay_tf.ReplayBuffer(trajectory_spec(), 9), episode([1, 2]))
    views = [replay_tf.Episode(4), replay_tf.MonteCarlo(0.9), replay_tf.Sequence(2)]
    views.append(replay_tf.Chunk({"action": [0]}))
    transitions, info = buffer.sample(1, replay_tf.NStep(1, 0.9))
    handed = [buffer.sample(1, view)[0] for view in [replay_tf.Step(), *views]]
    handed += [transitions, *transitions, info, buffer.stats()]
    with replay_tf.ActorHub(buffer) as hub:
        handed.append(hub.writer())
    for kind in [*map(type, handed), *type(views[0]).__bases__]:
        assert getattr(replay_tf, kind.__name__) is kind


def test_every_error_of_ours_is_public():
    """Those of the stand-in for Reverb are caught by Reverb's names, or by Python's."""
    for module, source in SOURCES.items():
        if not module.startswith("reverb."):
            for name in re.findall(r"^class (\w+)\(.*ReplayError", source, re.MULTILINE):
                assert name in replay_tf.__all__


def test_the_package_can_be_inspected_without_ray_and_tf_agents():
    code = """
        import inspect, pydoc, sys
        sys.modules.update(ray=None, tf_agents=None)
        import pytest, replay_tf
        assert {"ReplayBuffer", "ActorHub"} <= dict(inspect.getmembers(replay_tf)).keys()
        assert "class ReplayBuffer" in pydoc.plain(pydoc.render_doc(replay_tf))
        assert all(hasattr(replay_tf, name) for name in dir(replay_tf))
        with pytest.raises(ImportError, match="pip install ray"):
            from replay_tf import RayReplayBuffer
        with pytest.raises(ImportError, match="pip install tf-agents"):
            replay_tf.Observer
    """
    run_python(code)


def test_dir_lists_what_is_installed_and_imports_none_of_it():
    code = """
        import sys, replay_tf
        print(*dir(replay_tf))
        assert not {"tensorflow", "tf_agents", "ray"} & sys.modules.keys()
    """
    names = run_python(code).split()
    assert ("RayReplayBuffer" in names) == bool(find_spec("ray"))
    assert ("Observer" in names) == bool(find_spec("tf_agents"))


@pytest.mark.long
def test_it_works_where_no_kernel_cache_can_be_written(tmp_path):
    shutil.copytree(
        ROOT / "replay_tf", tmp_path / "replay_tf", ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in a folder's place stops root too, as permissions would not.
    for folder in list(tmp_path.glob("replay_tf/**/")):
        (blocked := folder / "__pycache__").touch()
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from replay_tf.core.spec import arrays
        from replay_tf.core.buffer import Buffer
        from replay_tf.core.options import Options
        buffer = Buffer(Options(arrays.ArraySpec((), "int32"), 5))
        buffer.add([7])
        print(arrays.__file__.startswith(sys.argv[1]), buffer.sample(buffer.plan(None), 1)[0])
    """
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked / "cache"))
    assert run_python(code, tmp_path, **homes) == "True [7]\n"
