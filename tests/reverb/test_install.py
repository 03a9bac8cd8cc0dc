import re
import sys
import types
import typing
from pathlib import Path

import pytest

from replay_tf import ReplayError, reverb
from tests.helpers import run_python
from tests.reverb.parts import served, table


def test_install_loads_nothing_heavy_and_every_way_to_import_works():
    code = """
        import replay_tf.reverb; replay_tf.reverb.install(); replay_tf.reverb.install()
        import importlib.util, inspect, sys
        import reverb.platform.checkpointers_lib
        assert importlib.util.find_spec("reverb") and not {"tensorflow", "numba"} & {*sys.modules}
        from reverb import *
        from reverb import rate_limiters, replay_sample, server
        from reverb.platform.default import checkpointers
        from reverb.selectors import Fifo
        assert server.Table is Table and replay_sample.SampleInfo is SampleInfo
        assert checkpointers.DefaultCheckpointer is reverb.checkpointers.DefaultCheckpointer
        for name in [name for name in sys.modules if name.partition(".")[0] == "reverb"]:
            assert all(getattr(sys.modules[name], one) for one in sys.modules[name].__all__)
            inspect.getmembers(sys.modules[name])
        from reverb import TimestepDataset
        import numpy, pickle  # It looks for a function in every module.
        assert pickle.dumps(numpy.tanh) and not hasattr(reverb.structured, "tanh")
    """
    run_python(code)


def test_type_checkers_are_told_of_every_name_and_its_module():
    stub = Path(reverb.__file__).with_suffix(".pyi").read_text("utf-8")
    listed = {name: module for module, name in re.findall(r"from \.(\w+) import (\w+)", stub)}
    modules = {name: getattr(reverb, name).__module__ for name in reverb.__all__}
    assert listed == {name: module.rpartition(".")[2] for name, module in modules.items()}


def test_install_is_refused_after_the_real_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "reverb", real := types.ModuleType("reverb"))
    with pytest.raises(ReplayError, match="already been imported"):
        reverb.install()
    assert sys.modules["reverb"] is real


@pytest.mark.parametrize(
    "use, instead",
    [
        (lambda client: client.writer(3), "Client.trajectory_writer"),
        (lambda client: client.structured_writer([]), "Client.trajectory_writer"),
        (lambda client: client.trajectory_writer(1).append(1, partial_step=True), "one append"),
        (lambda client: client.server_info()["t"].num_episodes, "current_size"),
        (lambda client: table(extensions=[object()]), "a table without"),
        (lambda client: type("Own", (reverb.TableExtensionBase,), {})(), "a table without"),
        (lambda client: reverb.TimestepDataset(client.server_address), "TrajectoryDataset"),
        (lambda client: reverb.TimestepDataset.from_table_signature("t"), "TrajectoryDataset"),
        (lambda client: reverb.PatternDataset(None, []), "tf.data"),
        (lambda client: reverb.structured_writer.create_config({}, "t"), "create_item"),
        (lambda client: reverb.structured.Condition.step_index(), "create_item"),
        (lambda client: reverb.Tabel, "one of the names"),
    ],
)
def test_what_only_reverb_has_gets_one_sentence_that_fits_it(use, instead):
    with pytest.raises(ReplayError, match=rf"^[^\n]*, so use [^\n]*{instead}[^\n]*$") as caught:
        use(served()[1])
    assert "ActorHub" not in str(caught.value)


def test_what_only_reverb_has_can_be_named():
    patterns = reverb.structured_writer

    def annotated(
        configs: typing.Sequence[patterns.Config] | None,
        transform: typing.Callable[[patterns.ReferenceStep], patterns.Pattern],
        sampler: reverb.reverb_types.SelectorType | None,
        dataset: typing.Any = reverb.TimestepDataset.from_table_signature,
    ): ...

    assert patterns.Config is reverb.structured.Config
    assert len(typing.get_type_hints(annotated)) == 4
    assert not isinstance(served()[1].trajectory_writer(1), reverb.Writer)


def test_a_column_says_whether_it_is_squeezed():
    writer = served()[1].trajectory_writer(2)
    writer.append(1), writer.append(2)
    history, column = writer.history, reverb.TrajectoryColumn
    for one in (history[-1], history[:][0], column([history[0]], squeeze=True)):
        assert one.is_squeezed is True and one.shape == ()
    for one in (history[-1:], history[[0]], history[-1][:], column([history[0]])):
        assert one.is_squeezed is False and one.shape == (1,)
