"""What kind of model a run had, from its settings."""

from vlmx.analysis.entries import Entry
from vlmx.core.values import TARGET


def is_retriever(entry: Entry) -> bool:
    """Known by its arguments, which a user's subclass inherits. It records the default `frame_count`, unused."""
    return {"model.fps", "model.peak_share", "model.suppression_s"} <= entry.run.record.settings.keys()


def is_hybrid(entry: Entry) -> bool:
    return f"model.retriever.{TARGET}" in entry.run.record.settings


def model_name(entry: Entry) -> str | None:
    """A user's class may have no name but its own, and an import may have none at all."""
    settings = entry.run.record.settings

    def name_of(part: str) -> str | None:
        name = settings.get(f"{part}.name") or settings.get(f"{part}.{TARGET}", "").rpartition(".")[2]
        return str(name) or None

    return f"{name_of('model.retriever')} + {name_of('model.vlm')}" if is_hybrid(entry) else name_of("model")
