"""Finding the answer in ordinary sentences: after "the answer is", or in a reply's conclusion."""

import re

from reward_models.notation import as_number, split_list, tidy

WINDOW = 2000
"""Characters that a statement or conclusion is looked for in. The bound keeps the time linear in the reply."""

# A dollar sign opens maths only where it cannot be a price: see "costs $5 and $6".
_MATH = r"\$\$[^$]+\$\$|\\\((?s:.+?)\\\)|\\\[(?s:.+?)\\\]|\$[^\s$](?:[^$\n]*[^\s$])?\$(?!\d)|\$ [^$\n]+ \$(?!\d)"
_ATOM = r"[-\u2212(\[]*\\?[$\u20ac\u00a3]?-?(?:\.?\d|\\[a-zA-Z]|[\u221a\u03c0\u00bc-\u00be])\S*"
_JOIN = r"(?<![,;.:])(?:\s+(?:[-+*/x=^\u00d7\u00f7\u2212\u2248]|\\times|\\cdot|\\div)\s+|\s(?=\d+/\d))"
_SCALE = r"(?<![,;.:])\s(?:hundred|thousand|[mb]illion|trillion|percent)\b"
_VALUE = re.compile(rf"{_MATH}|(?<![\w.]){_ATOM}(?:{_JOIN}{_ATOM})*(?:{_SCALE})?")
_SENTENCE_END = re.compile(rf"{_MATH}|(?P<end>(?<![ap]\.m)[.!?]+(?:\*\*)?(?=\s|$)|\n)")
_CLAUSE_END = re.compile(
    r"(?:[,;:]|\s[-\u2014(])?\s*\b(?:since|because|which|as|so|after|when|where|given|i\.e|I hope)\b|\s\((?=[a-z]{2})"
)
_SEPARATOR = re.compile(r"[\s,;|/]*(?:(?:or|and|to|maybe|perhaps|possibly|even)\b[\s,]*)*(?:[a-z]\s*=\s*)?")
HEDGE = re.compile(
    r"\b(?:or|either|maybe|perhaps|possibl[ey]|might|may be|could(?: also)? be|can also be|between|candidates?|guess\w*"
    r"|options?|one of|among|not sure|unsure|alternatively|otherwise)\b",
    re.IGNORECASE,
)
_TASK = re.compile(
    r"^\W*(?:find|compute|calculate|solve|evaluate|determine|simplify|what|how|let|suppose|first|next|step \d"
    r"|question|problem|q:)\b|\b(?:you asked|asks? (?:us|me|for)|asked to|(?:need|have|want|going) to "
    r"(?:find|add|subtract|multiply|divide|calculate|compute|solve|determine|know)|must still|cannot|can't)\b",
    re.IGNORECASE,
)
_COURTESY = re.compile(r"^\W*(?:I hope|hope th|let me know|feel free|is there anything|done|that's it)", re.IGNORECASE)
_DENIAL = re.compile(
    r"(?:\bnot|n't|\bnever|\b(?:more|less|greater|fewer) than|\bat (?:least|most))(?: be| equal to)?\W*$"
)
_ASIDE = re.compile(r"\b(?:in|for|after|on|over|per|from|with|at|(?<!total )(?<!sum )of(?: the)?|all|each|to \w+)\s+$")
_LOOSE_END = re.compile(
    r"\b(?:the|an?|and|or|but|to|of|is|are|we|so|then|by|with|from|for|that|which|plus|minus|times|if|in)$|[-+*/=,:(]$"
)


def sentences(text: str) -> list[str]:
    found, start = [], 0
    for match in _SENTENCE_END.finditer(text):
        if match["end"]:
            found.append(text[start : match.end()])
            start = match.end()
    return [sentence for sentence in (*found, text[start:]) if re.search(r"[^\s*#_>`.-]", sentence)]


def stated(rest: str, truncated: bool) -> list[str]:
    """The answer's parts in the text after "the answer is". Empty where it states nothing."""
    sentence = next(iter(sentences(rest[:WINDOW])), "")
    if truncated and not rest[rest.find(sentence) + len(sentence) - 1 :].startswith(("\n", ". ", ".\n", "! ", "* ")):
        return []
    clause = _CLAUSE_END.split(sentence, maxsplit=1)[0].strip().strip("*_ ").rstrip(".*")
    if not clause or sentence.rstrip().endswith("?") or re.match(r"not\b", clause):
        return []
    if "!" in clause[-1] and not re.search(r"[$\\]", clause):
        clause = clause.rstrip("!")
    tidied = tidy(clause)
    is_formula = not re.search(r"(?<![\\a-zA-Z{])[a-zA-Z]{3}", re.sub(r"\\text\{[^{}]*\}|\band\b", "", tidied))
    if is_formula or as_number(tidied) or (not _VALUE.search(clause) and len(clause.split()) <= 3):
        return [clause]
    return _chosen(clause)


def concluded(text: str, question: str) -> tuple[list[str], str]:
    """The answer's parts in a finished reply's last sentence, or nothing and the reason."""
    found = [s.strip() for s in sentences(re.sub(r"<<[^<>]*>>", "", text[-WINDOW:])) if not _COURTESY.match(s)]
    if not found:
        return [], "no answer"
    last = found[-1]
    words = " ".join(last.split()).rstrip(".")
    if last.endswith("?") or _TASK.search(last) or (len(words.split()) > 3 and words in " ".join(question.split())):
        return [], "repeats or restates the question"
    if not (parts := _chosen(last)):
        is_word = len(found) == 1 and len(last.split()) == 1 and not _VALUE.search(last)
        return ([last.rstrip("!")], "conclusion") if is_word else ([], "no answer")
    trailing = last[last.replace("**", "  ").rfind(parts[-1]) + len(parts[-1]) :]
    if not last.rstrip("*").endswith((".", "!")) and (_LOOSE_END.search(last.rstrip("*")) or len(trailing.split()) > 3):
        return [], "cut off before its answer"
    if (len(found) > 1 and _lists_another(found[-2], last)) or (HEDGE.search(last) and len(parts) == 1):
        return [], "several candidates"
    return parts, "conclusion"


def _lists_another(earlier: str, last: str) -> bool:
    """Whether two sentences differ in nothing but one plain number, as the items of a list do."""
    shapes = {_VALUE.sub("0", sentence).strip(" .,;") for sentence in (earlier, last)}
    values = [as_number(tidy(value)) for sentence in (earlier, last) for value in _VALUE.findall(sentence)]
    return len(shapes) == 1 and len(values) == 2 and all(values) and values[0] != values[1]


def _chosen(sentence: str) -> list[str]:
    """The value that a sentence asserts, with those listed beside it."""
    bold = [text for text in re.findall(r"\*\*([^*]+)\*\*", sentence) if _VALUE.search(text)]
    if len(bold) == 1 and not HEDGE.search(sentence):
        sentence = bold[0]
    sentence = sentence.replace("**", "  ")
    values = [value for value in _VALUE.finditer(sentence) if not _DENIAL.search(sentence[: value.start()][-30:])]
    if not values:
        return []
    results = [value for value in values if "=" in value[0] or sentence[: value.start()].rstrip().endswith("=")]
    central = results or [value for value in values if not _ASIDE.search(sentence[: value.start()][-30:])] or values
    first = last = values.index(central[-1])

    def joined(index: int) -> bool:
        return bool(_SEPARATOR.fullmatch(sentence[values[index].end() : values[index + 1].start()]))

    if HEDGE.search(sentence):
        first, last = 0, len(values) - 1
    while first > 0 and joined(first - 1):
        first -= 1
    while last < len(values) - 1 and joined(last):
        last += 1
    listed = sentence[values[first].start() : values[last].end()]
    if first < last and len(split_list(tidy(listed))) == 1 and re.match(r"\W*[(\[]", listed):
        return [listed]  # one tuple or interval
    return [_trimmed(value[0]) for value in values[first : last + 1]]


def _trimmed(value: str) -> str:
    value = value.rstrip(".,;:!")
    if value.count("(") != value.count(")") and "," not in value:
        value = value.strip("()")
    return value
