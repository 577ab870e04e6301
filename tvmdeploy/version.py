"""The version, readable without the slow import of `importlib.metadata`."""

__version__ = "0.1.0"
