import codecs

import pytest

from replay_tf import InvalidArgumentError
from replay_tf.training.config_files import load_settings, shipped_configs

TEXT = "# café\ninclude 'dqn_pong.gin'\nenvironment.game = 'qbert'\nnetwork.dense = (\n  7,\n)\n"


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_loads_by_name(name):
    assert load_settings(name).train.warmup_steps == 1000


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode("cp1252"),
        TEXT.encode("utf-16"),
        TEXT.replace("'qbert'", "“qbert”").replace(" = ", "\xa0=\xa0").encode(),
        TEXT.replace("environment", "\tenvironment").rstrip().encode(),
    ],
)
def test_a_config_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    path = tmp_path / "mes réglages" / "my config.gin"
    path.parent.mkdir()
    path.write_bytes(data)
    expected = load_settings("dqn_pong", ["environment.game='qbert'", "network.dense=(7,)"])
    assert load_settings(str(path)) == expected != load_settings("dqn_pong")


def test_bindings_work_after_a_shell_has_taken_their_quotes():
    bindings = ["environment.game=ALE/Qbert-v5", "agent.double=true", "train.steps=1e4"]
    settings = load_settings("dqn_pong", bindings)
    assert (settings.environment.game, settings.agent.double, settings.train.steps) == (
        "ALE/Qbert-v5",
        True,
        10_000,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("agent.gama = 0.9", "did you mean 'agent.gamma'"),
        ("agnet.gamma = 0.9", "did you mean 'agent.gamma'"),
        ("gamma = 0.9", "did you mean 'agent.gamma'"),
        ("include 'dqn_pong.gin'\n\nagent.gamma 0.9", "line 3"),
        ("environment.game = pong", "quotes around text"),
        ("agent.gamma = 2", "agent.gamma must be a finite number from 0 to 1"),
        ("agent.double = 'yes'", "agent.double must be a bool"),
        ("network.dense = (0,)", "each size in a network"),
        ("network.dense = (1,", "bad.gin"),
        ("agent.gamma = %MISSING", "MISSING"),
        ("include 'bad.gin'", "includes itself"),
        ("include 'dqn_pnog.gin'", "did you mean 'dqn_pong'"),
    ],
)
def test_a_bad_config_gets_one_line(tmp_path, text, message):
    (tmp_path / "bad.gin").write_text(text)
    with pytest.raises(InvalidArgumentError, match=message) as caught:
        load_settings(str(tmp_path / "bad.gin"))
    assert "\n" not in str(caught.value)


def test_macros_work(tmp_path):
    (tmp_path / "macro.gin").write_text("LENGTH = 77\ntrain.steps = %LENGTH")
    assert load_settings(str(tmp_path / "macro.gin")).train.steps == 77


@pytest.mark.parametrize(("actors", "least"), [(0, 6), (4, 24)])
def test_a_capacity_that_could_never_give_a_transition_is_refused(actors, least):
    bindings = ["agent.n_step=5", f"actors.count={actors}"]
    for capacity in (2, least - 1):
        with pytest.raises(InvalidArgumentError, match=f"replay.capacity.*at least {least}"):
            load_settings("dqn_pong", [*bindings, f"replay.capacity={capacity}"])
    enough = load_settings("dqn_pong", [*bindings, f"replay.capacity={least}"])
    assert enough.replay.capacity == least


def test_updates_further_apart_than_the_run_is_long_are_refused_unless_it_only_warms_up():
    with pytest.raises(InvalidArgumentError, match="no update"):
        load_settings("dqn_pong", ["train.steps_per_update=1e9"])
    assert load_settings("dqn_pong", ["train.steps=3"]).train.steps == 3


def test_a_config_and_what_it_includes_can_be_under_a_scheme():
    import tensorflow as tf

    for name, text in {"mine": "include 'base.gin'", "base": "train.steps = 77"}.items():
        with tf.io.gfile.GFile(f"ram://configs/{name}.gin", "w") as file:
            file.write(text)
    assert load_settings("ram://configs/mine").train.steps == 77
