"""What kind of model a run had, from its settings."""

from vlmx.analysis.entries import Entry
from vlmx.core.values import TARGET


def is_retriever(entry: Entry) -> bool:
    """Known by its arguments, which a user's subclass inherits. It records the default `frame_count`, unused."""
    return {"model.fps", "model.peak_share", "model.suppression_s"} <= entry.run.record.settings.keys()


def is_hybrid(entry: Entry) -> bool:
    return f"model.retriever.{TARGET}" in entry.run.record.settings
