"""The part of a reply that is addressed to the reader, which both parsers start from."""

import re
import unicodedata

_THOUGHT = r"(?:think|thinking|thought|thoughts|reasoning|analysis|seed:think)"
_OPENS_THOUGHT = re.compile(rf"[<\[◁]{_THOUGHT}[>\]▷]|<\|begin_of_thought\|>|<\|channel\|?>{_THOUGHT}", re.I)
_CLOSES_THOUGHT = re.compile(rf"[<\[◁]/{_THOUGHT}[>\]▷]|<\|end_of_thought\|>|<\|channel\|>final|<channel\|>", re.I)
_ENDS_TURN = re.compile(r"<\|(?:endoftext|end_of_text|im_end|eot_id)\|>|<(?:end_of_turn|end_of_utterance|turn\||eos)>")
_OPENS_ANSWER = re.compile(r"<answer>|<\|begin_of_box\|>|\\(?:boxed|fbox)", re.I)
_CLOSES_ANSWER = re.compile(r"</answer>|<\|end_of_box\|>|<br ?/?>", re.I)
_MARKUP = re.compile(
    r"<\|\w{1,30}\|>|</?(?:strong|em|code|span|end_of_\w{1,12})>|</\w{1,12}>|<(?:b|i|u|p|s)>(?=[^<]{1,200}</)"
    r"|```(?:json|text)?|\\(?:text\w{0,3}|math\w{2,3}|displaystyle|left|right)\b|\\[()\[\],;! ]"
    r"|[*`$\u200b-\u200f\ufeff]|(?<!\w)_+|(?<!_)_+(?!\w)"
)
_PLAIN_PUNCTUATION = str.maketrans(
    "\u2018\u2019\u201c\u201d\u3002\u3001\u3010\u3011\u300c\u300d\u2010\u2011\u2212\r", '\'\'"".,[]""---\n'
)


def plain_text(text: str) -> str:
    """`text` without markup, full-width forms or runs of white space. Line breaks stay."""
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", text).translate(_PLAIN_PUNCTUATION))
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.split("\n"))))


def spoken_text(reply: str) -> str:
    """From the thinking block's end to the turn's, as plain text. Empty if the model never stopped thinking."""
    spoken = _CLOSES_THOUGHT.split(_ENDS_TURN.split(reply)[0])[-1]
    if _OPENS_THOUGHT.search(spoken):
        return ""
    # Tags and boxes say what the word "answer" says, so the parsers need know only the word.
    return plain_text(_CLOSES_ANSWER.sub("\n", _OPENS_ANSWER.sub(" answer: ", spoken)))
