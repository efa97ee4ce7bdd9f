r"""Restoring LaTeX commands whose backslash was read as an escape, as when \frac became a form feed and "rac"."""

import re

from llm_rl.records import Messages

_ESCAPES = {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v"}
_ANYWHERE = (
    r"[\a\x08](?=[a-z]{2})"
    r"|\f(?=(?:rac|orall|box|lat|rown)(?![a-z]))"
    r"|\v(?=(?:ec|ar(?:phi|epsilon|theta|nothing|rho|pi)|dots|ert|ee)(?![a-z]))"
    r"|\r(?=(?:ight(?:arrow)?|floor|ceil|vert)(?![a-z]))"
    r"|\t(?=(?:imes|heta|riangle|herefore|ilde|ext(?:bf|it|rm|tt|sf|style|normal))(?![a-z])|(?:ext|frac) ?\{)"
)
# After a tab or a line break, these could also be words or code.
_IN_MATHS = (
    r"\t(?=(?:anh?|au|op?|ext|frac)(?![a-z]))"
    r"|\r(?=(?:ho|angle|m)(?![a-z]))"
    r"|\n(?=(?:eq|abla|otin|leq|geq|mid)(?![a-z]))"
)
_SUSPECT = re.compile(r"[\a-\r][a-z]")  # a quick test that most texts fail
_PIECE = re.compile(rf"(?P<sure>{_ANYWHERE})|(?P<doubtful>{_IN_MATHS})|(?P<fence>(?<!\\)\$\$?|\\[][()])")


def has_lost_backslashes(content: str | Messages) -> bool:
    text = content if isinstance(content, str) else " ".join([message["content"] for message in content])
    return not text.isprintable() and bool(_SUSPECT.search(text)) and prompt_with_backslashes(content) != content


def prompt_with_backslashes(content: str | Messages) -> str | Messages:
    """As `with_backslashes`, for a text or a conversation. What a tool returned stays as it is."""
    if isinstance(content, str):
        return with_backslashes(content)
    return [m if m["role"] == "tool" else m | {"content": with_backslashes(m["content"])} for m in content]


def with_backslashes(text: str) -> str:
    """Returns the text with those commands restored. Tabs and line breaks of its own stay."""
    if not _SUSPECT.search(text):
        return text
    in_maths = False

    def restored(match: re.Match[str]) -> str:
        nonlocal in_maths
        if match["fence"]:
            in_maths = not in_maths if match[0][0] == "$" else match[0][1] in "(["
        return _ESCAPES[match[0]] if match["sure"] or (match["doubtful"] and in_maths) else match[0]

    return _PIECE.sub(restored, text)
