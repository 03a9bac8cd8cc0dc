"""A small rendered world in the style of the pixel-control suites, with no need for OpenGL."""

from typing import Any

import gymnasium
import numpy as np

# Whether the camera follows the body, which makes the floor slide by in every frame.
SCENES = {"rgb_fixed_camera": False, "rgb_tracking_camera": True}

_SIZE = 84
_CANVAS = 2 * _SIZE  # Drawn large and shrunk, for smooth edges.
_HORIZON = 76
_JOINTS = 6
_EPISODE_STEPS = 500
_SUBPIXEL_BITS = 4


class Scene(gymnasium.Env):
    """A jointed body that flails over a chequered floor under a shaded sky, as 84x84 RGB."""

    def __init__(self, *, tracking: bool, seed: int) -> None:
        self._tracking = tracking
        self._random = np.random.default_rng(seed)
        self.observation_space = gymnasium.spaces.Box(0, 255, (_SIZE, _SIZE, 3), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(2**_JOINTS, seed=seed)
        rows, columns = np.mgrid[:_CANVAS, :_CANVAS].astype(np.float32)
        across = columns - _CANVAS / 2
        self._backdrop = np.clip(
            (110 - 0.5 * np.hypot(rows - _HORIZON, 0.4 * across))[..., None] * [0.45, 0.75, 1.1],
            0,
            255,
        ).astype(np.uint8)
        depth = 90 / (rows[_HORIZON:] - _HORIZON + 12)
        self._floor_x = across[_HORIZON:] * depth / 40
        self._floor_row = np.floor(2 * depth).astype(np.int32)
        light = 1.2 / (1 + 0.1 * depth + 0.02 * self._floor_x**2)
        self._tiles = [
            (light[..., None] * colour).astype(np.uint8) for colour in ([30, 55, 80], [55, 85, 115])
        ]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self._angles = self._random.uniform(-1, 1, _JOINTS)
        self._spins = np.zeros(_JOINTS)
        self._position = 0.0
        self._steps = 0
        return self._draw(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        torques = 2.0 * (action >> np.arange(_JOINTS) & 1) - 1
        self._spins = 0.85 * self._spins + 0.08 * torques - 0.04 * self._angles
        self._angles = self._angles + self._spins
        speed = 0.08 * float(self._spins.sum())
        self._position += speed
        self._steps += 1
        return self._draw(), speed, False, self._steps == _EPISODE_STEPS, {}

    def _draw(self) -> np.ndarray:
        import cv2  # No requirement: each of its distributions overwrites the others.

        camera = self._position if self._tracking else 0.0
        canvas = self._backdrop.copy()
        dark = (np.floor(self._floor_x + camera).astype(np.int32) + self._floor_row) & 1
        canvas[_HORIZON:] = np.where(dark[..., None], *self._tiles)
        hip = np.array([_CANVAS / 2 + 40 * (self._position - camera), 70])
        for leg in self._angles.reshape(2, -1):
            headings = np.cumsum(leg)
            limbs = 22 * np.stack([np.sin(headings), np.cos(headings)], axis=1)
            joints = np.vstack([hip - [0, 34], hip, hip + np.cumsum(limbs, axis=0)])
            points = [(joints * 2**_SUBPIXEL_BITS).astype(np.int32)]
            for width, colour in ((9, (150, 105, 60)), (5, (205, 150, 95)), (1, (240, 195, 140))):
                cv2.polylines(canvas, points, False, colour, width, cv2.LINE_AA, _SUBPIXEL_BITS)
        return cv2.resize(canvas, (_SIZE, _SIZE), interpolation=cv2.INTER_AREA)
