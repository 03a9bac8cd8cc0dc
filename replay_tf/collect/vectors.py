"""What differs between vector environments: when they reset, and how they lay out their infos."""

from collections.abc import Mapping
from typing import Any, TypeGuard

import gymnasium
import numpy as np

from replay_tf.collect.types import Infos, VectorEnvironment
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError

NEXT_STEP, SAME_STEP, DISABLED = MODES = "next_step", "same_step", "disabled"
_MODES_BY_GYMNASIUM_NAME = {"NextStep": NEXT_STEP, "SameStep": SAME_STEP, "Disabled": DISABLED}
# The infos hold final observations under the first key from Gymnasium 1.1 on, under the second in
# Gymnasium 0.29 and ManiSkill, and under the third in Gym 0.23.
FINAL_OBSERVATION_KEYS = "final_obs", "final_observation", "terminal_observation"


def is_vector(environment: object) -> TypeGuard[VectorEnvironment]:
    return hasattr(environment, "num_envs") and hasattr(environment, "single_observation_space")


def autoreset_mode(envs: VectorEnvironment, given: str | None) -> str:
    """Returns the mode that the user gave, or else the one that `envs` declares."""
    if given is not None and given not in MODES:
        raise InvalidArgumentError(f"autoreset must be one of {list(MODES)}; got {given!r}")
    own = certain_mode(envs)
    if own and given and given != own:
        raise InvalidArgumentError(f"autoreset={given!r}, but the mode of {envs!r} is {own!r}")
    # Metadata comes last: vectors of one kind of environment share it, and each overwrites it.
    metadata = getattr(envs, "metadata", None) or {}
    if mode := own or given or _mode_named(metadata.get("autoreset_mode")):
        return mode
    raise InvalidArgumentError(
        f"{envs!r} declares no autoreset mode, and a wrong guess would store false transitions. "
        'Pass autoreset="same_step" if the step that ends an episode returns the next one\'s first '
        'observation, as in Gym, Gymnasium 0.29 and ManiSkill; "next_step" if the step after it '
        'does; or "disabled" if you reset the environments yourself'
    )


def certain_mode(envs: VectorEnvironment) -> str | None:
    """Returns the mode that the vector itself runs by, where that can be seen."""
    unwrapped = getattr(envs, "unwrapped", envs)
    # Gymnasium 1.0 declares nothing, but all of its own vectors reset on the next step.
    step_module = getattr(getattr(unwrapped, "step", None), "__module__", None) or ""
    if step_module.startswith("gymnasium.") and gymnasium.__version__.startswith("1.0."):
        return NEXT_STEP
    return _mode_named(getattr(unwrapped, "autoreset_mode", None))


def _mode_named(declared: object) -> str | None:
    name = str(getattr(declared, "value", declared))
    return name if name in MODES else _MODES_BY_GYMNASIUM_NAME.get(name)


def merged_infos(infos: Infos | None, missing: object = 0) -> Mapping[str, Any]:
    """Returns a vector's infos as one dict, also from a list with a dict for each environment."""
    if not isinstance(infos, list | tuple):
        return infos if isinstance(infos, Mapping) else {}
    dicts = [info if isinstance(info, Mapping) else {} for info in infos]
    return {key: [info.get(key, missing) for info in dicts] for key in set().union(*dicts)}


def atari_game_starts(infos: Mapping[str, Any]) -> np.ndarray:
    """Returns the frame at which each emulator's game began, which every reset changes."""
    if not infos.keys() >= {"frame_number", "episode_frame_number"}:
        raise InvalidStepError(
            "an AtariVectorEnv may report an end without resetting, which only its infos show: "
            "pass the infos of every step"
        )
    return np.subtract(infos["frame_number"], infos["episode_frame_number"])
