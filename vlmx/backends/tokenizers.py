"""transformers makes a tokenizer of whatever files are there, and says nothing when most of it is missing."""

from typing import Any

from vlmx.core.errors import UsageError

_MORE_THAN_BYTES = 1000


def require_whole_tokenizer(tokenizer: Any, chat_template: Any, source: str) -> None:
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
