"""A table's faulty rows: refused all at once, or left out and told."""

import logging
from collections.abc import Sequence

from vlmx.core.errors import UsageError

logger = logging.getLogger(__name__)

_SCREENFUL = 20


def refuse_or_tell(faults: Sequence[str], *, skip: bool, kept_count: int, remedy: str = "") -> None:
    """Each fault is a sentence that starts with its row's place."""
    if not faults:
        return
    lines = list(faults[:_SCREENFUL])
    if len(faults) > _SCREENFUL:
        lines.append(f"... and {len(faults) - _SCREENFUL:,} more.")
    listed = "".join(f"\n  {line}" for line in lines)
    if skip and kept_count:
        logger.warning("%s row(s) are left out, so scores are of a subset:%s", f"{len(faults):,}", listed)
        return
    way_out = "To go on without faulty rows, set benchmark.skip_bad_rows=true." if kept_count else ""
    advice = f"{remedy} {way_out}".strip()
    message = f"{faults[0]} {advice}" if len(faults) == 1 else f"{len(faults):,} rows are faulty:{listed}\n{advice}"
    raise UsageError(message.strip())
