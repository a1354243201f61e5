import pytest

from tests.support.command_line import call  # noqa: F401
from tests.support.scripted_server import server  # noqa: F401
from tests.support.videos import make_video
from vlmx.core.records import Clip


@pytest.fixture(scope="package")
def clip(tmp_path_factory):
    """Frames 0 to 99, at ten a second."""
    return Clip(make_video(tmp_path_factory.mktemp("served") / "é #1?.mp4", 100, fps=10))
