"""What a frame's pixels depend on besides the file."""

from functools import cache

_RULES = 2  # raise it with any change to how frames are indexed, chosen, converted or fitted


@cache
def pixel_version() -> str:
    """For keys of stored frames. It imports neither library."""
    from importlib.metadata import version

    return f"rules {_RULES}, av {version('av')}, pillow {version('pillow')}"
