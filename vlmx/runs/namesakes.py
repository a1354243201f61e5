"""Telling apart clips whose files share a name, such as c1/video.mp4 and c2/video.mp4, so that each has its draws."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from vlmx.core.records import Clip, Item


def with_draw_names(chosen: Sequence[Item], everything: Sequence[Item]) -> list[Item]:
    """Namesakes are sought in the whole benchmark, so that no selection or shard changes a draw."""
    video_ids: dict[object, dict[Path, str]] = defaultdict(dict)
    for item in everything:
        video_ids[_likeness(item.clip)].setdefault(item.clip.path, item.video_id)
    names = {likeness: _names(namesakes) for likeness, namesakes in video_ids.items() if len(namesakes) > 1}
    return [
        replace(item, clip=replace(item.clip, draw_name=own[item.clip.path]))
        if (own := names.get(_likeness(item.clip)))
        else item
        for item in chosen
    ]


def _likeness(clip: Clip) -> object:
    return clip.path.name, clip.start_s, clip.end_s


def _names(video_ids: Mapping[Path, str]) -> dict[Path, str]:
    """Ids where they differ, as a benchmark's videos may lie under several roots. Shared folders are left out."""
    have_own_ids = len(set(video_ids.values())) == len(video_ids)
    parts = {path: PurePath(video_id if have_own_ids else path).parts for path, video_id in video_ids.items()}
    shared = len(os.path.commonprefix(list(parts.values())))  # noqa: RUF071 (these are components)
    return {path: "/".join(own[shared:]) for path, own in parts.items()}
