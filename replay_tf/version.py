"""The version of the package. setup.py runs this file alone, so it must import nothing."""

__version__ = "0.2.0"
