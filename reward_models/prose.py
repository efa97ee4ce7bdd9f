"""Finding the answer in ordinary sentences: after "the answer is", or in a reply's conclusion."""

import re
from itertools import takewhile

from reward_models import phrases
from reward_models.notation import split_list, tidy
from reward_models.quantities import as_number

WINDOW = 2000
"""How many characters are searched for a statement or conclusion. This keeps the time linear in the reply's length."""

# A dollar sign opens maths only where it cannot be a price: see "costs $5 and $6".
_MATH = r"\$\$[^$]+\$\$|\\\((?s:.+?)\\\)|\\\[(?s:.+?)\\\]|\$[^\s$](?:[^$\n]*[^\s$])?\$(?!\d)|\$ [^$\n]+ \$(?!\d)"
_ATOM = r"[-\u2212\u2013(\[]{0,4}\\?[$\u20ac\u00a3\u20b9]?-?(?:\.?\d|\\[a-zA-Z]|[\u221a\u03c0\u00bc-\u00be])\S*"
_SPELLED_OPERATOR = r"plus|minus|times|take away|(?<=% )of|(?:multiplied|divided) by"
_JOIN = (
    rf"(?<![,;.:])(?:\s+(?:[-+*/x=^\u00d7\u00f7\u2212\u2248]|\\times|\\cdot|\\div|{_SPELLED_OPERATOR})\s+|\s(?=\d+/\d))"
)
_SCALE = r"(?<![,;.:])\s(?:dozen|hundred|thousand|[mb]illion|trillion|percent)\b"
VALUE = re.compile(rf"{_MATH}|(?<![\w.])(?:[a-z] ?[<>\u2264\u2265]=? ?)?{_ATOM}(?:{_JOIN}{_ATOM})*(?:{_SCALE})?")
_SENTENCE_END = re.compile(rf"{_MATH}|(?P<end>(?<![ap]\.m)(?<![.!?])[.!?]+(?:\*\*)?(?=\s|$)|\n)")
_SEPARATOR = re.compile(
    r"[\s,;|/]*(?:(?:or|and|to|maybe|perhaps|possibly|even)\b[\s,]*)*(?:[a-z]\s*=\s*|\(?[A-Ea-e][.):]\s*)?"
)
_BULLET = re.compile(r"^[ \t]*(?:[-*\u2022]|\d{1,2}[.)])[ \t]+", re.MULTILINE)
_LABEL = re.compile(r"^\W*[A-Ja-e][.):]\s")
_LETTER_THEN_REASONS = re.compile(r"\W*([A-J])\W*\n\W*(?:Explanation|Reason\w*|Because)\b")
_MAX_OPTION_WORDS = 12
_DECORATED_NUMBER = re.compile(
    r"""(?<![^\s=(])(?:["'`_{<\u201c\u2018]+|\*)(-?[\d.,/]*\d)(?:["'`_}>\u201d\u2019]+|\*)(?![^\s.,!)])"""
)
_COPULA = re.compile(r"\b(?:is|are|be|equals)\b:?")


def sentences(text: str) -> list[str]:
    """Splits the text into sentences and lines, keeping each formula whole."""
    found, start, text = [], 0, _BULLET.sub("", text) if "\n" in text else text
    for match in _SENTENCE_END.finditer(text):
        if match["end"]:
            found.append(text[start : match.end()])
            start = match.end()
    return [sentence for sentence in (*found, text[start:]) if re.search(r"[^\s*#_>`.-]", sentence)]


def stated(rest: str, truncated: bool) -> list[str]:
    """Returns the answer's parts from the text that follows "the answer is", or nothing if it states none."""
    sentence, *later = sentences("x" + rest[:WINDOW]) or [""]
    on_next_line = not sentence[1:].strip("*_: \n")
    sentence, *later = later or [""] if on_next_line else [sentence[1:], *later]
    if truncated and not (later or rest.rstrip(" ").endswith("\n")):
        return []
    if on_next_line and _LABEL.match(sentence.lstrip() + " "):
        return [choice] if (choice := _choice("", "\n".join(rest.strip("*_: \n").split("\n\n")[:1]))) else []
    clause = phrases.CLAUSE_END.split(" " + sentence.lstrip("*_ "), maxsplit=1)[0].strip().strip("*_ ").rstrip(".*")
    if not clause or sentence.rstrip().endswith("?") or re.match(r"not\b", clause):
        return []
    if VALUE.search(clause) and _trails_off(sentence):
        return []
    if not re.search(r"[$\\]", clause):
        clause = clause.rstrip("!")
    if phrases.CHOICE.match(clause) and (choice := _choice(clause, "")):
        return [choice]
    if is_formula(clause) or as_number(tidy(clause)):
        listed = takewhile(lambda line: is_formula(line) and VALUE.search(line), later if on_next_line else ())
        return [clause, *(line.strip() for line in listed)]
    if not VALUE.search(clause) and len(clause.split()) <= 3:
        return [clause]
    # "Here is how to get the answer:" introduces working, and not the answer.
    return [] if on_next_line and any(map(VALUE.search, later)) else _chosen(clause, leading=True)


def concluded(text: str, question: str) -> tuple[list[str], str]:
    """Returns the answer's parts from a finished reply's last sentence, with their source or the reason for none."""
    text = _DECORATED_NUMBER.sub(r"\1", re.sub(r"<<[^<>]*>>", "", text[-WINDOW:]))
    text = re.sub(r"(?<=\d)\*\*(?=\d)", "^", text)  # a power, not bold type
    found = [sentence.strip() for sentence in sentences(text)]
    while found and phrases.POSTSCRIPT.match(found[-1]) and not VALUE.fullmatch(found[-1]):
        found.pop()
    if not found:
        return [], "no answer"
    last = found[-1]
    words = " ".join(last.split()).rstrip(".")
    is_quoted = len(words.split()) > 3 and words in " ".join(question.split())
    if last.endswith("?") or phrases.TASK.search(last) or is_quoted:
        return [], "repeats or restates the question"
    if choice := _choice(last, text):
        earlier = _choice(found[-2], "") if len(found) > 1 and len(found[-2].split()) <= 3 else None
        return ([], "several candidates") if earlier and earlier != choice else ([choice], "conclusion")
    if opening := _LETTER_THEN_REASONS.match(text):
        return [opening[1]], "conclusion"
    if _trails_off(last):
        return [], "cut off before its answer"
    parts = _predicate(last, alone=len(found) == 1) or _chosen(last)
    if not parts:
        return [], "no answer"
    trailing = last.replace("**", "  ").rpartition(parts[-1])[2]
    if not last.rstrip("*").endswith((".", "!")) and len(trailing.split()) > 3:
        return [], "cut off before its answer"
    if (len(found) > 1 and _lists_another(found[-2], last)) or phrases.DOUBT.search(last):
        return [], "several candidates"
    return parts, "conclusion"


def trimmed(value: str) -> str:
    """Returns a match of `VALUE` without the sentence's punctuation."""
    value = value.rstrip(".,;:!\"'\u201d\u2019\u00bb_`")
    return value.strip("()") if value.count("(") != value.count(")") and "," not in value else value


def _choice(sentence: str, text: str) -> str | None:
    """Returns the option that a reply ends on, as in "Option B", "So (B) is correct" or a last line "B. Granite"."""
    *earlier, line = text[-WINDOW:].replace("**", "").strip().split("\n")
    if _LABEL.match(line + " ") and not any(_LABEL.match(each + " ") for each in earlier[-2:]):
        return line.strip() if len(sentences(line)) <= 2 and len(line.split()) <= _MAX_OPTION_WORDS else None
    sentence = sentence.replace("**", "").replace("$", "")
    named = phrases.CHOICE.search(sentence)
    if not named or phrases.HEDGE.search(sentence) or re.search(r"\b(?:not|wrong|incorrect|false)\b|n't", sentence):
        return None
    letters = set(re.findall(r"(?<![\w'])(?!I |A [a-z]{3})[A-J](?![\w'])", sentence)) | {named[named.lastindex or 0]}
    values = _chosen(sentence)
    return " ".join([f"({letters.pop()})", *values]) if len(letters) == 1 and len(values) <= 1 else None


def _trails_off(sentence: str) -> bool:
    sentence = sentence.strip().removesuffix("**")
    return bool(phrases.LOOSE_END.search(sentence[-20:]) or phrases.NEXT_STEP.match(sentence))


def is_formula(text: str) -> bool:
    """Returns whether the text has no English words in it, other than marked ones, "and" and "or"."""
    return not re.search(r"(?<![\\a-zA-Z{])[a-zA-Z]{2}", re.sub(r"\\text\{[^{}]*\}|\b(?:and|or)\b|pi", "", tidy(text)))


def _predicate(sentence: str, alone: bool) -> list[str]:
    """Returns what follows the last "is", if that is a formula or one word."""
    *subject, predicate = _COPULA.split(sentence)
    predicate = predicate.strip().rstrip(".!").strip("*_ ").rstrip(".")
    if VALUE.search(predicate):
        is_sole = subject and not (phrases.HEDGE.search(subject[-1]) and VALUE.search(subject[-1]))
        return [predicate] if is_sole and is_formula(predicate) and not phrases.DENIAL.search(subject[-1]) else []
    return [predicate] if predicate.isalpha() and (subject or alone) and not VALUE.search(sentence) else []


def _lists_another(earlier: str, last: str) -> bool:
    """Returns whether two sentences differ in nothing but one plain number, as the items of a list do."""
    shapes = {VALUE.sub("0", _LABEL.sub("", sentence)).strip(" .,;") for sentence in (earlier, last)}
    values = [as_number(tidy(value)) for sentence in (earlier, last) for value in VALUE.findall(sentence)]
    return len(shapes) == 1 and len(values) == 2 and all(values) and values[0] != values[1]


def _chosen(sentence: str, leading: bool = False) -> list[str]:
    """Returns the value that a sentence asserts, and any that are listed beside it.

    With `leading`, a value at the start of the sentence is preferred.
    """
    hedged = phrases.HEDGE.search(sentence)
    bold = [text for text in re.findall(r"\*\*([^*]+)\*\*", sentence) if VALUE.search(text)]
    sentence = bold[0] if len(bold) == 1 and not hedged else sentence.replace("**", "  ")

    def lead(value: re.Match[str]) -> str:
        return sentence[max(0, value.start() - 30) : value.start()]

    values = [value for value in VALUE.finditer(sentence) if not phrases.DENIAL.search(lead(value))]
    if not values:
        return []
    results = [value for value in values if "=" in value[0] or lead(value).rstrip().endswith("=")]
    central = results or [value for value in values if not phrases.ASIDE.search(lead(value))] or values
    first = last = 0 if leading and not values[0].start() and not results else values.index(central[-1])

    def joined(index: int) -> bool:
        return bool(_SEPARATOR.fullmatch(sentence[values[index].end() : values[index + 1].start()]))

    if hedged:
        first, last = 0, len(values) - 1
    while first > 0 and joined(first - 1):
        first -= 1
    while last < len(values) - 1 and joined(last):
        last += 1
    listed = sentence[values[first].start() : values[last].end()]
    if first < last and len(split_list(tidy(listed))) == 1 and re.match(r"\W*[(\[]", listed):
        return [listed]  # one tuple or interval
    return [trimmed(value[0]) for value in values[first : last + 1]]
