"""What the question says about the answer: its options, the formulas that it states, and the form that it asks for."""

import re
from fractions import Fraction
from functools import cached_property, lru_cache
from string import ascii_uppercase

from reward_models.equivalence.expressions import Expression, parse, variables_in
from reward_models.notation import compact, is_word, split_outside_brackets, tidy, unmarked, unwrapped

_MAX_FORMULAS = 40
_LABEL = re.compile(
    r"(?:\\(?:text|math)(?:bf|rm)? ?\{ ?)?(?<![^\s${}*,;?:~)\uff1f\uff1a\uff09])"
    r"(?P<open>[(\uff08]?)(?P<letter>[A-Za-z])(?P<close> ?[)\uff09]|[.:\uff0e\u3001])(?:[\\ ]*\})?"
)
"""An option's label, such as `B.`, `b )` or a bold `(B)`, also with Chinese punctuation."""
_COMMAND = r"(?:^|[.:?)$\n] *|\b(?:then|and|please|\w+ly) )"
"""The text before a verb that shows the verb to be an instruction."""
_FORM = re.compile(
    rf"{_COMMAND}(?:expand|multiply|distribute|rationali[sz]e|factor(?:i[sz]e)?(?! of))\b"
    r"|\b(?:(?:prime|complete) factori[sz]ation|partial fractions?|complet\w+ the square|positive exponents"
    r"|(?:standard|expanded|factored|vertex|intercept|polar|exponential|logarithmic|product) form"
    r"|as an? (?:single|power|product|polynomial|sum))\b",
    re.IGNORECASE,
)
_CONVERSION = re.compile(r"\b(?:convert|express|write|rewrite|change|decimal|percent\w*|fraction|notation)\b", re.I)
_SIMPLIFYING = re.compile(r"\b(?:lowest terms|simplest|simplif\w+|reduce\w*)\b", re.IGNORECASE)
_ROUNDING = re.compile(r"\b(?:round\w*|nearest|decimal|significant|d\.?p|s\.?f)\b", re.IGNORECASE)
_ORDER = re.compile(
    rf"{_COMMAND}(?:sort|order|arrange|rank)\b|\b(?:write|find|list|give)(?: \w+)? the (?:first|next) \w+ terms"
    r"|\b(?:write|find|list|give|enter|put|express|determine|compute|what)\b(?:(?!\bif\b|such that)[^.?]){0,200}\b"
    r"(?:respectively|(?:least|smallest|greatest|largest) to|(?:\w\wcreasing|\w+scending|that|this) order"
    r"|in order(?! (?:to|for|that)))",
    re.IGNORECASE,
)
_MEASUREMENT = re.compile(
    r"(?:[-\d.,]+(?: ?\\times ?10\^\S+)? ?[a-zA-Z]{1,3}(?: ?/ ?[a-zA-Z]+)?(?:\^\S+)?(?: ?\\times ?|$))+"
)
_MAX_WORDS_OF_A_BARE_SUM = 6


class Task:
    """A question, with what it asks of the answer.

    Each property is computed on first use, because most answers are settled without the question.
    """

    def __init__(self, question: str) -> None:
        self.question = question

    @cached_property
    def options(self) -> dict[str, str]:
        """The tidied text of each lettered option, by its capital letter. Empty if there are none."""
        labels = self._labels
        ends = [*(label.start() for label in labels[1:]), len(self.question)]
        texts = (self.question[label.end() : end].strip() for label, end in zip(labels, ends, strict=False))
        lines = (tidy(text if index < len(labels) - 1 else text.split("\n")[0]) for index, text in enumerate(texts))
        return dict(zip(ascii_uppercase, lines, strict=False))

    @cached_property
    def _labels(self) -> list[re.Match[str]]:
        """The last run of labels A, B, C... in one style."""
        runs: dict[tuple[str, str, bool], list[re.Match[str]]] = {}
        found: list[re.Match[str]] = []
        for label in _LABEL.finditer(self.question):
            opening, letter, closing = label.group("open", "letter", "close")
            style = opening, closing, letter.islower()
            if letter in "Aa":
                runs[style] = []
            if style in runs and letter.upper() == ascii_uppercase[len(runs[style]) : len(runs[style]) + 1]:
                runs[style].append(label)
                # Two or three labels within a line, or in lower case, are more often points or parts of a question.
                starts_line = self.question.endswith("\n", 0, label.start())
                if len(runs[style]) >= (4 if letter.islower() else 2 if starts_line or opening else 3):
                    found = runs[style]
        return found

    @cached_property
    def _stem(self) -> str:
        """The question without its options, which state the answer without asking for it to be rewritten."""
        return self.question[: self._labels[0].start()] if self._labels else self.question

    @cached_property
    def statements(self) -> list[str]:
        """The tidied runs of mathematics between the question's words."""
        pieces = [tidy(piece) for piece in re.split(r"\$+|\\[()\[\]]|\n|[.?:](?:\s|$)", self._stem)]
        runs = []
        for piece in [*pieces, tidy(self._stem)]:
            text = unmarked(re.sub(r"divided by", "/", piece))
            text = re.sub(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,}", lambda word: "\n" if is_word(word[0]) else word[0], text)
            for line in re.split(r"[\n?]|[.:] |[^\x00-\x7f\u2248]+", text):
                runs += split_outside_brackets(line.strip(), "[,;]")[::2]
        return [run for run in dict.fromkeys(unwrapped(run.rstrip(".:= ")) for run in runs) if run][-_MAX_FORMULAS:]

    @cached_property
    def sides(self) -> list[str]:
        """The statements, with each equation split into its sides."""
        return [side for statement in self.statements for side in split_outside_brackets(statement, "=")[::2] if side]

    @cached_property
    def formulas(self) -> list[Expression]:
        """The trees of those sides that parse."""
        return list(filter(None, map(parse, self.sides)))

    @cached_property
    def variables(self) -> set[str]:
        """The letters that the question may use as variables. The m of "5 m" counts too."""
        return variables_in(tidy(self._stem))

    def has_variable(self, letter: str) -> bool:
        """Returns whether the letter appears in one of its formulas, other than as the unit of a number."""
        pattern = rf"(?<![a-zA-Z\\_']){letter}(?![a-zA-Z])"
        return any(re.search(pattern, side) and not _MEASUREMENT.fullmatch(side) for side in self.sides)

    def states(self, tidied: str) -> bool:
        """Returns whether the text is one of the question's statements, or a side of one."""
        return compact(tidied) in map(compact, [*self.statements, *self.sides])

    def mentions(self, pattern: str) -> bool:
        """Returns whether the regular expression matches the question, in any letter case and without its options."""
        return bool(re.search(pattern, self._stem, re.IGNORECASE))

    @cached_property
    def names_a_form(self) -> bool:
        """Whether the question asks for one form, as "expand" and "in vertex form" do."""
        return bool(_FORM.search(self._stem))

    @cached_property
    def is_a_conversion(self) -> bool:
        """Whether it asks for another spelling of a number, or is as bare as "What is 3/8?"."""
        sentences = [each for each in re.split(r"[.?!]\s|\n", self._stem) if re.search(r"\d", each)]
        words = re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}", " ".join(sentences))
        return len(words) <= _MAX_WORDS_OF_A_BARE_SUM or any(map(_CONVERSION.search, sentences))

    def asks_to_rewrite(self, tidied: str) -> bool:
        """Returns whether the question gives this very text to be converted or worked out."""
        return bool(self.question) and self.states(tidied) and self.is_a_conversion

    @cached_property
    def numbers(self) -> set[Fraction]:
        """The unsigned numbers that are written in the question."""
        return set(map(Fraction, re.findall(r"\d{1,30}(?:\.\d{1,30})?", self._stem, re.ASCII)))

    @cached_property
    def asks_to_simplify(self) -> bool:
        return bool(_SIMPLIFYING.search(self._stem))

    @cached_property
    def asks_for_rounding(self) -> bool:
        return bool(_ROUNDING.search(self._stem))

    @cached_property
    def asks_for_an_order(self) -> bool:
        return bool(_ORDER.search(self._stem))


@lru_cache(maxsize=4096)
def task_of(question: str) -> Task:
    """Returns the question's `Task`, from a cache, because the replies of a group share their question."""
    return Task(question)
