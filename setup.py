"""Packaging for replay_tf. Tool settings are in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import find_packages, setup

README = Path(__file__).with_name("README.md")
VERSION = runpy.run_path(str(Path(__file__).parent / "replay_tf" / "version.py"))["__version__"]

# TF-Agents 0.19 installs only on Python 3.10 and 3.11, and only TensorFlow 2.15 suits it as it is.
WITH_TF_AGENTS = 'python_version < "3.12"'
WITHOUT_TF_AGENTS = 'python_version >= "3.12"'
INTEL_MAC = 'sys_platform == "darwin" and platform_machine == "x86_64"'

# They suit every TensorFlow from 2.15 on. replay_tf/formats/errors.py and the manual repeat them.
DATASET_REQUIREMENTS = [
    "av>=15",
    "h5py>=3.8",
    "importlib-resources",  # tensorflow-datasets imports it without asking for it.
    # Earlier ones verify no checksums, and some unpickle what a file tells them to. Later ones
    # install beside NumPy 1, which TensorFlow needs up to 2.17, but do not import.
    "pyarrow>=15,<26",
    "tensorflow-datasets>=4.9.10",
    # Later ones install beside the protobuf that TensorFlow needs up to 2.19, but do not import.
    "tensorflow-metadata<1.18",
]

TEST_REQUIREMENTS = [
    *DATASET_REQUIREMENTS,
    "cramjam",
    "matplotlib",
    "minari",
    "mock",  # For TF-Agents' own tests.
    "psutil",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    f'rlds; {WITH_TF_AGENTS} and sys_platform == "linux" and platform_machine == "x86_64"',
    # The settings that keep Ray on loopback in the tests rest on this version's internals.
    'ray==2.61.0; python_version >= "3.11"',  # It has no wheel for 3.10.
]

setup(
    name="replay_tf",
    version=VERSION,
    description="A deduplicated, compressed experience replay buffer for TensorFlow and TF-Agents",
    long_description=README.read_text(encoding="utf-8") if README.exists() else "",
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["replay_tf", "replay_tf.*"]), "replay_tf.configs"],
    package_dir={"replay_tf.configs": "configs"},
    package_data={"": ["*.pyi"], "replay_tf": ["py.typed"], "replay_tf.configs": ["*.gin"]},
    entry_points={"console_scripts": ["replay-tf = replay_tf.cli.main:run"]},
    # `make test-lowest` runs on exactly these floors.
    install_requires=[
        "absl-py>=1.0",
        "ale-py>=0.10",
        "gin-config>=0.5",
        "gymnasium>=1.0",
        "lazy-loader>=0.4",
        "loky>=3.5",
        "numba>=0.61",
        "numpy>=1.24",
        "pillow>=9.1",
        "tqdm>=4.60",
        "xxhash>=3",
        "zstandard>=0.16",
        f"tensorflow>=2.15,<2.16; {WITH_TF_AGENTS}",
        f"tf-agents>=0.19,<0.20; {WITH_TF_AGENTS}",
        f"tensorflow>=2.16; {WITHOUT_TF_AGENTS}",
        # tf.summary needs it, and the newest TensorFlow no longer brings it.
        f"tensorboard>=2.16.2; {WITHOUT_TF_AGENTS}",
        # Later ones have no wheels for these machines, and pip would try to compile them.
        f"ale-py>=0.10,<0.12; {INTEL_MAC}",
        f"numba>=0.61,<0.63; {INTEL_MAC}",
        f"cryptography>=38,<49; {INTEL_MAC} and {WITH_TF_AGENTS}",  # TensorBoard 2.15 brings it.
    ],
    extras_require={
        "snappy": ["cramjam>=2.5"],
        "ray": ["ray"],
        "datasets": DATASET_REQUIREMENTS,
        "bench": [
            "av",
            "cpprb",
            "crafter",
            'dm-control; python_version < "3.13"',  # It needs labmaze, which has no later wheels.
            "matplotlib",
            "psutil",
            "vizdoom",
            # Later ones bring pygame-ce, which overwrites the pygame that TF-Agents pins.
            f"vizdoom<1.3; {WITH_TF_AGENTS}",
            f'dm-reverb==0.14.0; {WITH_TF_AGENTS} and sys_platform == "linux"'
            ' and platform_machine == "x86_64"',
        ],
        "test": TEST_REQUIREMENTS,
        "dev": [*TEST_REQUIREMENTS, "mypy", "ruff"],
    },
    classifiers=[
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
