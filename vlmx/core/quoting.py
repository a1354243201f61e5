"""Text as a word of a command, in Hydra's grammar of overrides and in a shell's."""

import re
import shlex

KEYWORDS = ("null", "true", "false", "inf", "nan")
"""Words that Hydra reads as values, in any case, unless they are quoted."""


def override_value(text: str) -> str:
    """Quoted, unless Hydra reads it as text anyway."""
    is_bare = re.fullmatch(r"[A-Za-z/][\w:./-]*", text, re.ASCII) and text.lower() not in KEYWORDS
    return text if is_bare else quote(text)


def quote(text: str) -> str:
    """Backslashes are doubled where they come before a quote or an interpolation, and nowhere else."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: 2 * found[1] + "\\'" * bool(found[2]), text) + "'"


def shell_word(text: str) -> str:
    """Overrides often hold single quotes, which read better inside double ones than escaped."""
    return f'"{text}"' if "'" in text and not re.search(r'["$`\\!]', text) else shlex.quote(text)
