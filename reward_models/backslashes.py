r"""Restoring LaTeX commands whose backslash was read as an escape, as when \frac became a form feed and "rac"."""

import re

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


def with_backslashes(text: str, in_maths: bool = False) -> str:
    """Returns the text with those commands restored. Tabs and line breaks of its own stay.

    `in_maths` says that the text is a formula, though no dollar sign opens it.
    """
    if not _SUSPECT.search(text):
        return text

    def restored(match: re.Match[str]) -> str:
        nonlocal in_maths
        if match["fence"]:
            in_maths = not in_maths if match[0][0] == "$" else match[0][1] in "(["
        return _ESCAPES[match[0]] if match["sure"] or (match["doubtful"] and in_maths) else match[0]

    return _PIECE.sub(restored, text)
