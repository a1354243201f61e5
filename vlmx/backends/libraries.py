"""Libraries that only some models need."""

import shlex
import sys
from importlib.util import find_spec

from vlmx.core.errors import UsageError


def require_library(module: str, needed_by: str, *requirements: str) -> None:
    """`requirements` are what pip is given, if not the module's name."""
    if find_spec(module) is None:
        command = shlex.join([sys.executable, "-m", "pip", "install", *(requirements or [module])])
        raise UsageError(f"{needed_by} needs {module}, which is not installed. Run: {command}")
