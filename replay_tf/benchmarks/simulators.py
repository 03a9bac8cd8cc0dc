"""Random play in colour environments, as endless episodes of RGB frames.

Run each in a process of its own: they load renderers, and ViZDoom writes to the working folder.
"""

import functools
import os
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
from PIL import Image

Episodes = Generator[list[np.ndarray], None, None]

WALKER = "walker_walk"
PALETTED = "health_gathering_160x120"  # It is not resized, so its frames keep their few colours.
_ACTION_REPEAT, _FRAME_SKIP = 2, 4


class Simulator(NamedTuple):
    """A colour environment, and the package that it needs."""

    package: str
    episodes: Callable[[int], Episodes]  # It takes a seed.
    stack: int = 1  # An observation has this many frames.


def _walker_walk(seed: int) -> Episodes:
    os.environ.setdefault("MUJOCO_GL", "osmesa")
    from dm_control import suite

    random = np.random.default_rng(seed)
    environment = suite.load("walker", "walk", task_kwargs={"random": seed})
    actions = environment.action_spec()

    def rendered() -> np.ndarray:
        return environment.physics.render(84, 84, camera_id=0).copy()

    try:
        while True:
            step = environment.reset()
            frames = [rendered()]
            while not step.last():
                action = random.uniform(actions.minimum, actions.maximum)
                for _ in range(_ACTION_REPEAT):
                    step = environment.step(action)
                frames.append(rendered())
            yield frames
    finally:
        environment.physics.free()


def _crafter(seed: int) -> Episodes:
    import crafter

    random = np.random.default_rng(seed)
    environment = crafter.Env(seed=seed)
    while True:
        frames = [environment.reset()]
        is_over = False
        while not is_over:
            frame, _, is_over, _ = environment.step(random.integers(environment.action_space.n))
            frames.append(frame)
        yield frames


def _health_gathering(width: int, height: int, seed: int) -> Episodes:
    import vizdoom

    random = np.random.default_rng(seed)
    game = vizdoom.DoomGame()
    game.load_config(os.path.join(vizdoom.scenarios_path, "health_gathering.cfg"))
    game.set_window_visible(False)
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.set_seed(seed)
    game.init()
    buttons = np.eye(game.get_available_buttons_size()).tolist()
    try:
        while True:
            game.new_episode()
            frames = []
            while not game.is_episode_finished():
                screen = Image.fromarray(game.get_state().screen_buffer)
                frames.append(np.asarray(screen.resize((width, height), Image.Resampling.BOX)))
                game.make_action(buttons[random.integers(len(buttons))], _FRAME_SKIP)
            yield frames
    finally:
        game.close()


SIMULATORS = {
    WALKER: Simulator("dm_control", _walker_walk, stack=3),
    "crafter": Simulator("crafter", _crafter),
    "health_gathering": Simulator("vizdoom", functools.partial(_health_gathering, 96, 72)),
    PALETTED: Simulator("vizdoom", functools.partial(_health_gathering, 160, 120)),
}
