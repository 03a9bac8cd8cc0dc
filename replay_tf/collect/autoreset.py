"""When a vector environment resets its environments, and where it leaves final observations."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from replay_tf.core.errors import InvalidArgumentError, InvalidStepError

NEXT_STEP, SAME_STEP, DISABLED = MODES = "next_step", "same_step", "disabled"
_BY_GYMNASIUM_NAME = {"NextStep": NEXT_STEP, "SameStep": SAME_STEP, "Disabled": DISABLED}
# Those of Gymnasium 1.1 and later; of Gymnasium 0.29 and ManiSkill; and of Gym 0.23.
_FINAL_KEYS = "final_obs", "final_observation", "terminal_observation"


def autoreset_mode(envs: gymnasium.vector.VectorEnv, given: str | None) -> str:
    """Returns the mode that the user gave, or else the one that `envs` declares."""
    if given is not None and given not in MODES:
        raise InvalidArgumentError(f"autoreset must be one of {list(MODES)}; got {given!r}")
    if own := certain_mode(envs):
        if given not in (None, own):
            raise InvalidArgumentError(f"autoreset={given!r}, but the mode of {envs!r} is {own!r}")
        return own
    # Metadata comes last: vectors of one kind of environment share it, and each overwrites it.
    metadata = getattr(envs, "metadata", None) or {}
    if mode := given or _our_name(metadata.get("autoreset_mode")):
        return mode
    raise InvalidArgumentError(
        f"{envs!r} declares no autoreset mode, and a wrong guess would store false transitions. "
        'Pass autoreset="same_step" if the step that ends an episode returns the next one\'s first '
        'observation, as in Gym, Gymnasium 0.29 and ManiSkill; "next_step" if the step after it '
        'does; or "disabled" if you reset the environments yourself'
    )


def certain_mode(envs: gymnasium.vector.VectorEnv) -> str | None:
    """Returns the mode that the vector itself runs by, where that can be seen."""
    bare = getattr(envs, "unwrapped", envs)
    # Gymnasium 1.0 declares nothing, but all of its own vectors reset on the next step.
    stepped_by = getattr(getattr(bare, "step", None), "__module__", None) or ""
    if stepped_by.startswith("gymnasium.") and gymnasium.__version__.startswith("1.0."):
        return NEXT_STEP
    return _our_name(getattr(bare, "autoreset_mode", None))


def _our_name(mode: object) -> str | None:
    name = str(getattr(mode, "value", mode))
    return name if name in MODES else _BY_GYMNASIUM_NAME.get(name)


def final_key(infos: Mapping) -> str | None:
    """Returns the key under which the infos hold final observations, if they do."""
    return next((key for key in _FINAL_KEYS if key in infos), None)


def by_key(infos: object, missing: object = 0) -> Mapping[str, Any]:
    """Returns a vector's infos as one dict, also from a list with a dict for each environment."""
    if not isinstance(infos, list | tuple):
        return infos if isinstance(infos, Mapping) else {}
    each = [info if isinstance(info, Mapping) else {} for info in infos]
    return {key: [info.get(key, missing) for info in each] for key in set().union(*each)}


def atari_game_starts(infos: Mapping) -> np.ndarray:
    """Returns the frame at which each emulator's game began, which every reset changes."""
    if not infos.keys() >= {"frame_number", "episode_frame_number"}:
        raise InvalidStepError(
            "an AtariVectorEnv may report an end without resetting, which only its infos show: "
            "pass the infos of every step"
        )
    return np.subtract(infos["frame_number"], infos["episode_frame_number"])
