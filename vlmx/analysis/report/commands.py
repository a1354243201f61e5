"""Words for a command that a reader will paste."""

import re
import shlex


def shell_word(text: str) -> str:
    """Overrides often hold single quotes, which read better inside double ones than escaped."""
    return f'"{text}"' if "'" in text and not re.search(r'["$`\\!]', text) else shlex.quote(text)


def override_value(text: str) -> str:
    """In the grammar of overrides, where a bare word may be read as a number or a keyword."""
    is_keyword = text.lower() in ("null", "true", "false", "inf", "nan")
    if re.fullmatch(r"[A-Za-z/][\w./:-]*", text, re.ASCII) and not is_keyword:
        return text
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: 2 * found[1] + "\\'" * bool(found[2]), text) + "'"
