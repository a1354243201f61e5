"""What a video's path must be: a readable local file or folder."""

import os
import re
import stat
from pathlib import Path

from vlmx.core.errors import VideoError

_LOOKS_LIKE_URL = re.compile(r"(^|/)[a-zA-Z][a-zA-Z0-9+.-]+:")


def require_local(path: Path) -> os.stat_result:
    """The status of a file or folder, or a `VideoError` that says why it cannot be a video."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if _LOOKS_LIKE_URL.search(path.as_posix()):
            raise VideoError(f"{path} is not a local file, and URLs are not followed. Download it first.") from None
        raise VideoError(f"{path} does not exist. Put the video there, or correct its path.") from None
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    if not stat.S_ISDIR(status.st_mode):
        if not stat.S_ISREG(status.st_mode):
            raise VideoError(f"{path} is a pipe or a device. Save the video as an ordinary file.")
        if status.st_size == 0:
            raise VideoError(f"{path} is empty (0 bytes). Download or copy it again.")
    return status


def unreadable(path: Path, error: Exception) -> VideoError:
    reason = getattr(error, "strerror", None) or error
    return VideoError(f"{path} cannot be read ({reason}). Check its path, its permissions and its disk.")
