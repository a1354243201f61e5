"""Loading a model with nothing missing, or saying why it cannot be."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from vlmx.core.errors import UsageError, VlmxError, first_line

_MORE_THAN_BYTES = 1000


@contextmanager
def explained(what: str, to_check: str = "its files are whole and it fits in memory") -> Iterator[None]:
    try:
        yield
    except VlmxError:
        raise
    except Exception as error:  # the loaders raise many classes, none of them their own
        raise UsageError(f"Cannot load {what}: {first_line(error)}. Check that {to_check}.") from error


def require_all_weights(missing: Iterable[str], source: str) -> None:
    if names := sorted(missing):
        raise UsageError(
            f"{source} lacks {len(names)} of the model's weights, such as {names[0]}, "
            "which would be left random. Download or save it again."
        )


def require_whole_tokenizer(tokenizer: Any, chat_template: Any, source: str) -> None:
    """transformers makes a tokenizer of whatever files are there, and says nothing when most of it is missing."""
    words = "Which option is right"
    token_ids = [] if tokenizer is None else tokenizer.encode(words, add_special_tokens=False)
    if not token_ids or not set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()) - {"▁"}:
        fault = "has no vocabulary"
    elif len(token_ids) >= len(words) and len(tokenizer) > _MORE_THAN_BYTES:
        fault = "spells words letter by letter, so its merges are missing"
    elif not chat_template:
        fault = "has no chat template"
    else:
        return
    raise UsageError(
        f"The tokenizer of {source} {fault}. A file such as tokenizer.json or chat_template.jinja is missing: "
        "download the model again, or save its processor beside its weights."
    )
