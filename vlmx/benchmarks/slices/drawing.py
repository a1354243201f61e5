"""Drawing a dev and a holdout slice that share no video, and freezing them as manifests."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from vlmx.benchmarks.slices.manifests import FORMAT_VERSION, ROLES, Role
from vlmx.core.checks import require_range
from vlmx.core.errors import UsageError
from vlmx.core.files import write_text
from vlmx.core.records import Item

_ATTEMPTS = 30

Unit = list[Item]
"""A pair, or a lone item."""


def draw_slices(items: Sequence[Item], per_group: int, seed: int) -> dict[Role, list[Item]]:
    """`per_group` items of every group for each role, or one more to keep a pair whole.

    The draw depends on the seed and the ids alone, not on the order of rows or on Python's generator.
    """
    require_range("per_group", per_group, 1)
    units: dict[tuple[str, str], Unit] = defaultdict(list)
    for item in items:
        units[("item", item.item_id) if item.pair_id is None else ("pair", item.pair_id)].append(item)
    for attempt in range(_ATTEMPTS):
        groups: dict[str, list[Unit]] = defaultdict(list)
        for key in sorted(units, key=lambda key: hashlib.sha256(f"{seed}:{attempt}:{key[1]}".encode()).digest()):
            groups[min(item.group for item in units[key])].append(units[key])
        role_of, short_group = _draw(groups, per_group)
        if short_group is None:
            return {role: [item for item in items if role_of.get(item.item_id) == role] for role in ROLES}
    group = [item for item in items if item.group == short_group]
    raise UsageError(
        f"The group {short_group} has {len(group)} item(s) on {len({item.video_id for item in group})} video(s), "
        f"which did not give {per_group} each to dev and holdout without sharing a video. "
        "Lower per_group, or leave the group out with groups=[...]."
    )


def _draw(groups: dict[str, list[Unit]], per_group: int) -> tuple[dict[str, Role], str | None]:
    """Each drawn item's role, and the group that ran short, if one did."""
    owner_of_video: dict[str, Role] = {}
    role_of: dict[str, Role] = {}
    # Small groups choose first, before large ones have claimed their videos.
    for name in sorted(groups, key=lambda name: (len(groups[name]), name)):
        remaining = {role: iter(groups[name]) for role in ROLES}
        counts = dict.fromkeys(ROLES, 0)
        while min(counts.values()) < per_group:
            role = min(ROLES, key=counts.__getitem__)
            free = (u for u in remaining[role] if all(owner_of_video.get(item.video_id, role) == role for item in u))
            unit = next(free, None)
            if unit is None:
                return role_of, name
            counts[role] += len(unit)
            for item in unit:
                owner_of_video[item.video_id] = role_of[item.item_id] = role
    return role_of, None


def manifest_paths(folder: Path, name: str, version: int) -> dict[Role, Path]:
    """Where a new pair of manifests goes. Refuses to name one that exists."""
    require_range("version", version, 1)
    if not re.fullmatch(r"\w[\w.-]{0,100}", name):
        raise UsageError(f"name={name} cannot start a file's name. Use letters, digits, _ and -.")
    paths = {role: folder / f"{name}_{role}_v{version}.toml" for role in ROLES}
    for path in paths.values():
        if path.exists():
            raise UsageError(f"{path} exists, and a manifest is frozen. Set version={version + 1}, or another name.")
    return paths


def write_manifest(path: Path, benchmark: str, role: Role, items: Sequence[Item], description: str) -> None:
    fields = {"format_version": FORMAT_VERSION, "benchmark": benchmark, "role": role, "description": description}
    try:
        write_text(path, tomli_w.dumps({**fields, "item_ids": [item.item_id for item in items]}))
    except OSError as error:
        raise UsageError(f"Cannot write {path} ({error.strerror}). Choose another output_dir.") from error
