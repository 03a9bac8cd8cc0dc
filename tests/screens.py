"""Real colour frames that need no recording."""

import ale_py
import numpy as np
from ale_py import roms


def play_in_colour(game: str, count: int) -> np.ndarray:
    """Returns screens of random play, at half their size."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator, random = ale_py.ALEInterface(), np.random.default_rng(0)
    emulator.setInt("random_seed", 0)
    emulator.setInt("frame_skip", 2)
    emulator.loadROM(str(roms.get_rom_path(game)))
    actions, screens = emulator.getMinimalActionSet(), []
    for choice in random.integers(len(actions), size=count):
        emulator.act(actions[choice])
        screens.append(emulator.getScreenRGB()[::2, ::2].copy())
        if emulator.game_over():
            emulator.reset_game()
    return np.stack(screens)
