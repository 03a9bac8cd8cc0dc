import ast
import shutil
from importlib.util import find_spec

import pytest

import replay_tf
from tests.helpers import ROOT, run_python

LAYERS = ["cli", "benchmarks", "inspection", "training", "actors", "agents", "tf", "core"]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    above = LAYERS[: LAYERS.index(layer)]
    banned = {
        "core": {"tensorflow", "tf_agents"},
        "tf": {"tf_agents"},
        "actors": {"tf_agents"},
    }.get(layer, ())
    paths = list((ROOT / "replay_tf" / layer).rglob("*.py"))
    assert paths
    for path in paths:
        for package, *inside in imports_of(path):
            assert package not in banned, path
            assert package != "replay_tf" or not inside or inside[0] not in above, path


def test_every_public_name_loads_and_is_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name, module in replay_tf._MODULE_OF.items():
        assert f"`{name}" in manual
        needs = {"agents": "tf_agents", "actors.ray": "ray"}
        if all(find_spec(needed) for start, needed in needs.items() if module.startswith(start)):
            assert getattr(replay_tf, name).__name__ == name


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


def test_it_works_where_no_kernel_cache_can_be_written(tmp_path):
    shutil.copytree(
        ROOT / "replay_tf", tmp_path / "replay_tf", ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in a folder's place stops root too, as permissions would not.
    (blocked := tmp_path / "replay_tf/core/kernels/__pycache__").touch()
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
