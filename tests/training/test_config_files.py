import codecs

import gin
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
        TEXT.replace("'qbert'", "'qbert'  # l'été").encode("cp1252"),
        TEXT.replace("café", "聟 is a line break in UTF-8").encode("gbk"),
        TEXT.encode() + b"\x1a\r\n",
        TEXT.replace("café", "モジュール名").encode("shift_jis"),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("start", ["", "\xa0", "# €5 ½ ©\n", "# coding: cp1252\n"])
def test_a_short_config_is_not_taken_for_another_encoding(tmp_path, encoding, start):
    (tmp_path / "short.gin").write_text(f"{start}environment.game='à’", encoding)
    assert load_settings(str(tmp_path / "short")).environment.game == "à"


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (TEXT.encode("utf-16"), 1),
        (TEXT.encode("utf-16-be"), 1),
        (TEXT.encode("utf-16-le"), 2),
        (TEXT.replace("qbert", "qbért").encode("cp1252"), 3),
        (TEXT.replace("qbert", "q#bért").encode("cp1252"), 3),
        (TEXT.replace("'qbert'", "“qbert”").encode("cp1252"), 3),
    ],
)
def test_a_config_that_is_not_utf_8_is_refused_with_advice(tmp_path, data, line):
    (tmp_path / "bad.gin").write_bytes(data)
    with pytest.raises(InvalidArgumentError, match=rf"bad\.gin, line {line}: .*save .* as UTF-8"):
        load_settings(str(tmp_path / "bad.gin"))


@pytest.mark.parametrize("data", [b"\xff", b"\x89PNG\r\n", bytes(9999), b"\x81\0" * 9999], ids=len)
def test_a_binary_file_gets_one_short_line(tmp_path, data):
    (tmp_path / "bad.gin").write_bytes(data)
    with pytest.raises(InvalidArgumentError, match=r"^.*bad\.gin.{,500}\Z"):
        load_settings(str(tmp_path / "bad.gin"))


def test_an_include_starts_from_its_file_but_not_in_a_user_s_own_gin(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    (tmp_path / "base.gin").write_text("train.steps = 11")
    (tmp_path / "sub/base.gin").write_text("train.steps = 22", "utf-8-sig")
    (tmp_path / "sub/top.gin").write_text("train.steps = 5\n  include 'base.gin'")
    assert load_settings("sub/top").train.steps == 22 and not caplog.records
    with pytest.raises(OSError, match="Unable to open"):
        gin.parse_config_file("dqn_pong.gin")
    (tmp_path / "sub/base.gin").write_text("\ntrain.steps 22")
    with pytest.raises(InvalidArgumentError, match=r"^sub.base\.gin, line 2: .*\Z"):
        load_settings("sub/top")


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
        pytest.param("#" * (2**20 + 1), "too large", id="large"),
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


def test_the_codec_none_and_a_home_folder_need_no_quotes():
    bindings = ["replay.codec=none", "replay.directory=~/frames", "replay.max_bytes=none"]
    replay = load_settings("dqn_pong", bindings).replay
    assert (replay.codec, replay.directory, replay.max_bytes) == ("none", "~/frames", None)
