"""The nine datasets that MVP takes its videos from, and how each one's files are renamed or converted."""

from functools import partial
from pathlib import PurePosixPath

from vlmx.assets.encode import pictures_to_video, transcode_to_h264
from vlmx.assets.language_table import LanguageTable
from vlmx.assets.sources import Archives, OnHub, OnWeb, Source, drive_url
from vlmx.assets.unpack import Convert, Destination, Place

CHARADES_VIDEOS = OnWeb(
    "https://ai2-public-datasets.s3-us-west-2.amazonaws.com/charades/Charades_v1_480.zip", "Charades_v1_480.zip"
)
CHARADES_LICENCE_URL = "https://prior.allenai.org/projects/data/charades/README.txt"
_SSV2 = "20bn-something-something-v2"
_ORIGINS: dict[str, OnWeb | OnHub] = {
    "pt": OnWeb("https://storage.googleapis.com/dm-perception-test/zip_data/valid_videos.zip", "valid_videos.zip"),
    "ssv2": OnWeb(
        "https://apigwx-aws.qualcomm.com/qsc/public/v1/api/download/software/dataset/AIDataset/"
        f"Something-Something-V2/{_SSV2}",
        _SSV2,
        part_suffixes=("-00", "-01"),
    ),
    "intphys": OnWeb("https://download-intphys.cognitive-ml.fr/dev.tar.gz", "dev.tar.gz"),
    "inflevel": OnWeb("https://pub-7320908bcb5b4cdea63c22bc2a38600c.r2.dev/inflevel_lab.tar.gz", "inflevel_lab.tar.gz"),
    "grasp": OnWeb(drive_url("1_xPzN0MS3vVlci4yHL5FBH8N_ZpL6mt8"), "grasp_videos.zip"),
    "clevrer": OnWeb(
        "http://data.csail.mit.edu/clevrer/videos/validation/video_validation.zip", "video_validation.zip"
    ),
    "star": CHARADES_VIDEOS,
    "vinoground": OnHub("HanSolo9682/Vinoground", "vinoground_videos.zip"),
}
_LICENCE_URLS = {
    "pt": "https://github.com/google-deepmind/perception_test",
    "ssv2": "https://www.qualcomm.com/developer/software/something-something-v-2-dataset",
    "intphys": "https://intphys.cognitive-ml.fr/",
    "inflevel": "https://github.com/allenai/inflevel",
    "grasp": "https://github.com/i-machine-think/grasp",
    "clevrer": "http://data.csail.mit.edu/clevrer/README.txt",
    "star": CHARADES_LICENCE_URL,
    "vinoground": "https://huggingface.co/datasets/HanSolo9682/Vinoground",
    "language_table": "https://github.com/google-research/language-table",
}


def video_sources(video_ids: frozenset[str]) -> list[Source]:
    """A video's id starts with the name of its source."""
    held_by = {name: frozenset(v for v in video_ids if v.startswith(f"{name}/")) for name in _LICENCE_URLS}
    conversions: dict[str, tuple[Place, Convert]] = {
        "ssv2": (_place_ssv2, transcode_to_h264),
        "intphys": (_place_intphys, partial(pictures_to_video, fps=24, picture_count=100)),
    }
    sources: list[Source] = []
    for name, origin in _ORIGINS.items():
        place, convert = conversions.get(name, (partial(_place_under, name), None))
        sources.append(
            Archives(
                name=name,
                origin=origin,
                video_ids=held_by[name],
                place=place,
                convert=convert,
                # A tar cannot be read in part, so it is kept for the next selection.
                is_bulk=isinstance(origin, OnHub) or origin.file_name.endswith(".zip"),
                licence_url=_LICENCE_URLS[name],
            )
        )
    name, url = "language_table", "gs://gresearch/robotics/language_table/0.0.1"
    return [*sources, LanguageTable(name=name, url=url, video_ids=held_by[name], licence_url=_LICENCE_URLS[name])]


def _place_under(folder: str, member: PurePosixPath) -> Destination:
    """The archive's top folder, whatever its name, becomes `folder`."""
    video = "/".join([folder, *(member.parts[1:] or member.parts)])
    return Destination(video, video)


def _place_ssv2(member: PurePosixPath) -> Destination | None:
    video = f"ssv2/{member.stem}.mp4"
    return Destination(video, video) if member.suffix == ".webm" else None


def _place_intphys(member: PurePosixPath) -> Destination | None:
    """`dev/O1/01/1/scene/scene_001.png` is a frame of `_O1_01_1.mp4`. Depth maps and masks lie beside `scene`."""
    if member.parent.name != "scene" or member.suffix != ".png":
        return None
    video = f"intphys/_{'_'.join(member.parts[-5:-2])}.mp4"
    return Destination(video, video, is_frame=True)
