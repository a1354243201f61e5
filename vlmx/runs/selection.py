"""Choosing a run's items. A pair is never split, and a shard holds whole videos."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from vlmx.core.checks import require_choice
from vlmx.core.errors import UsageError
from vlmx.core.records import Item
from vlmx.core.selection import Manifest, Selection

logger = logging.getLogger(__name__)


def select_items(items: Sequence[Item], selection: Selection, benchmark_name: str) -> list[Item]:
    return shard_of(select_unsharded(items, selection, benchmark_name), selection)


def select_unsharded(items: Sequence[Item], selection: Selection, benchmark_name: str) -> list[Item]:
    """What all the shards cover together, in the manifest's order or else the benchmark's."""
    repeated = [item_id for item_id, count in Counter(item.item_id for item in items).items() if count > 1]
    if repeated:
        raise UsageError(f"The benchmark gives the id {repeated[0]} to more than one item. Make its ids unique.")
    chosen = list(items) if selection.manifest is None else _from_manifest(items, selection.manifest, benchmark_name)
    pairs: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        pairs[_unit_key(item)].append(item)
    units = [pairs[key] for key in dict.fromkeys(map(_unit_key, chosen))]
    if added := sum(map(len, units)) - len(chosen):
        logger.warning("The manifest splits pairs, so their %d other items were added.", added)
    if selection.groups is not None:
        known = list(dict.fromkeys(item.group for item in chosen))
        for group in selection.groups:
            require_choice("groups", group, known)
        units = [unit for unit in units if any(item.group in selection.groups for item in unit)]
    if selection.per_group is not None:
        units = _first(units, selection.per_group, by_group=True)
    if selection.limit is not None:
        units = _first(units, selection.limit, by_group=False)
    if not units:
        raise UsageError("No item is left to run. Check the benchmark, and manifest, groups, per_group and limit.")
    return [item for unit in units for item in unit]


def shard_of(items: Sequence[Item], selection: Selection) -> list[Item]:
    """Deal out videos, joined wherever a pair spans two, each to the shard with the fewest items so far."""
    if selection.shard_count == 1:
        return list(items)
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    clusters = DisjointSet(key for item in items for key in (_unit_key(item), f"video:{item.video_id}"))
    for item in items:
        clusters.merge(_unit_key(item), f"video:{item.video_id}")
    loads, shards = [0] * selection.shard_count, {}
    for cluster, size in Counter(clusters[_unit_key(item)] for item in items).items():
        shards[cluster] = loads.index(min(loads))
        loads[shards[cluster]] += size
    return [item for item in items if shards[clusters[_unit_key(item)]] == selection.shard_index]


def _unit_key(item: Item) -> str:
    return f"item:{item.item_id}" if item.pair_id is None else f"pair:{item.pair_id}"


def _first(units: list[list[Item]], count: int, *, by_group: bool) -> list[list[Item]]:
    """Units until `count` items are reached, which a last pair may pass."""
    taken: Counter[str] = Counter()
    kept = []
    for unit in units:
        scope = unit[0].group if by_group else ""
        if taken[scope] < count:
            taken[scope] += len(unit)
            kept.append(unit)
    return kept


def _from_manifest(items: Sequence[Item], manifest: Manifest, benchmark_name: str) -> list[Item]:
    if manifest.benchmark != benchmark_name:
        raise UsageError(
            f"The manifest {manifest.name} is a slice of {manifest.benchmark}, not of {benchmark_name}. "
            f"Set benchmark={manifest.benchmark}, or give another manifest."
        )
    by_id = {item.item_id: item for item in items}
    by_alias: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        for alias in item.aliases:
            by_alias[alias].append(item)
    unknown = [item_id for item_id in manifest.item_ids if item_id not in by_id and item_id not in by_alias]
    if unknown:
        raise UsageError(
            f"The manifest {manifest.name} names {len(unknown)} items that {benchmark_name} lacks, such as "
            f"{', '.join(unknown[:3])}. Correct the ids, or load the table and options that it was made from."
        )
    chosen = {}
    for item_id in manifest.item_ids:
        matches = [by_id[item_id]] if item_id in by_id else by_alias[item_id]
        if len(matches) > 1:
            logger.warning(
                "The id %s is ambiguous: it fits %d rows. Taking the last, %s, as VLMaxxing does.",
                *(item_id, len(matches), matches[-1].item_id),
            )
        chosen[matches[-1].item_id] = matches[-1]
    return list(chosen.values())
