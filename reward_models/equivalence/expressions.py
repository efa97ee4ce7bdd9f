"""Parsing a LaTeX or plain-text formula into a tree. A formula with any token left over has no tree."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from reward_models.notation import FUNCTIONS, compact, is_word

_GREEK = (
    "alpha|beta|gamma|delta|(?:var)?epsilon|zeta|eta|(?:var)?theta|iota|kappa|lambda|mu|nu|xi|rho|sigma|tau|upsilon"
    "|(?:var)?phi|chi|psi|omega|Gamma|Delta|Theta|Lambda|Xi|Phi|Psi|Omega|ell|hbar"
)
_LETTER = rf"\\(?:{_GREEK})(?![a-zA-Z])|[a-zA-Z]"
SYMBOL = (
    rf"(?:\\(?:bar|vec|hat|tilde|dd?ot|overline|overrightarrow) ?\{{(?:{_LETTER})+\}}|{_LETTER})"
    r"(?:_(?:\{(?:[^{}]|\{[^{}]*\})+\}|\d+|[a-zA-Z]|\\[a-zA-Z]+))?'*"
)
_WORD = re.compile(r"\\(?:text|begin|end|mathbb)\{[^{}]*\}|(?<![\\a-zA-Z])[a-zA-Z]{2,}")
_TOKEN = re.compile(rf"(?P<number>\d+\.?\d*|\.\d+)|(?P<symbol>{SYMBOL})|\^\\circ|\\[a-zA-Z]+|\S", re.ASCII)
_GROUPS = {"(": ")", "[": "]", "{": "}"}
_FENCES = {"|": ("abs", "|"), r"\lfloor": ("floor", r"\rfloor"), r"\lceil": ("ceiling", r"\rceil")}
_TIMES, _OVER = ("*", r"\cdot", r"\times"), ("/", r"\div")
_FUNCTIONS = {f"\\{name}": name for name in FUNCTIONS}
_CONSTANTS = (r"\pi", "e", "i")
_MAX_DEPTH = 30


class Expression(NamedTuple):
    """A node of a formula's tree.

    For example, `2/x` is a "product" of the "number" 2 and the "reciprocal" of the "symbol" x.
    """

    kind: str
    operands: tuple["Expression", ...] = ()
    text: str = ""
    """A number's digits, or the name of a symbol, a constant or an unknown function."""

    def walk(self) -> Iterator["Expression"]:
        """Yields this node and all nodes below it."""
        yield self
        for operand in self.operands:
            yield from operand.walk()

    @property
    def variables(self) -> set[str]:
        return {node.text for node in self.walk() if node.kind == "symbol"}

    @property
    def kinds(self) -> set[str]:
        """The kinds of all nodes in the tree."""
        return {node.kind for node in self.walk()}


def node(kind: str, *operands: Expression) -> Expression:
    """Returns the node that applies the operation `kind` to the operands."""
    return Expression(kind, operands)


def number(digits: str) -> Expression:
    """Returns the leaf for a number with these digits."""
    return Expression("number", text=digits)


@lru_cache(maxsize=65_536)
def parse(tidied: str) -> Expression | None:
    """Returns the formula's tree, or None if the text is not one formula or uses notation such as a sum or a limit."""
    tokens = list(_TOKEN.finditer(tidied))
    plain = [token.span() for token in tokens if token.lastgroup == "symbol" and len(token[0]) > 1]
    if any(not any(start < word.start() < end for start, end in plain) for word in _words(tidied)):
        return None
    try:
        return _Parser(tokens).until("")
    except _Unreadable:
        return None


def variables_in(tidied: str) -> set[str]:
    """Returns the names of the variables in any text, which need not be one formula."""
    return {_name(symbol[0]) for symbol in _symbols(tidied)} - set(_CONSTANTS)


def renamed(tidied: str, names: Mapping[str, str]) -> str:
    """Returns the text with its variables renamed, where `names` maps each old name to a new one."""
    for symbol in reversed(list(_symbols(tidied))):
        if new := names.get(_name(symbol[0])):
            tidied = f"{tidied[: symbol.start()]} {new} {tidied[symbol.end() :]}"
    return " ".join(re.sub(r" ?\^ ?", "^", tidied).split())


def _words(tidied: str) -> Iterator[re.Match[str]]:
    return (word for word in _WORD.finditer(tidied) if word[0].startswith("\\") or is_word(word[0]))


def _symbols(tidied: str) -> Iterator[re.Match[str]]:
    in_words = {index for word in _words(tidied) for index in range(*word.span())}
    return (token for token in _TOKEN.finditer(tidied) if token["symbol"] and token.start() not in in_words)


def _name(symbol: str) -> str:
    return re.sub(r"_(\d\d+)", r"_{\1}", compact(symbol)).replace(r"\var", "\\")


class _Unreadable(Exception):
    pass


class _Parser:
    """A recursive-descent parser. `_kinds` says which tokens are numbers and which are symbols."""

    def __init__(self, tokens: list[re.Match[str]]) -> None:
        self._tokens = [token[0] for token in tokens] + [""] * 8
        self._kinds = [token.lastgroup for token in tokens] + [None] * 8
        self._place = 0
        self._closings: list[str] = []

    @property
    def _next(self) -> str:
        return self._tokens[self._place]

    def _take(self, *expected: str) -> str:
        """Consumes and returns the next token. If it is not one of `expected`, returns "" and consumes nothing."""
        token = self._next
        if not token or (expected and token not in expected):
            return ""
        self._place += 1
        return token

    def until(self, closing: str) -> Expression:
        (expression,) = self._listed(closing, most=1)
        return expression

    def _listed(self, closing: str, most: int = 8) -> list[Expression]:
        self._closings.append(closing)
        if len(self._closings) > _MAX_DEPTH:
            raise _Unreadable
        items = [self._sum()]
        while len(items) < most and self._take(","):
            items.append(self._sum())
        if self._take() != self._closings.pop():
            raise _Unreadable
        return items

    def _sum(self) -> Expression:
        terms = [self._term()]
        while self._next in ("+", "-"):
            terms.append(self._term())
        return node("sum", *terms) if len(terms) > 1 else terms[0]

    def _term(self) -> Expression:
        signs = [self._take("+", "-"), self._take("-")]
        factors = [self._power()]
        while (operator := self._take(*_TIMES, *_OVER)) or self._factor_follows():
            factor = node("negative", self._power()) if operator and self._take("-") else self._power()
            factors.append(node("reciprocal", factor) if operator in _OVER else factor)
        term = node("product", *factors) if len(factors) > 1 else factors[0]
        for _ in range(signs.count("-")):
            term = node("negative", term)
        return term

    def _factor_follows(self) -> bool:
        if self._kinds[self._place] == "number":  # `2 3` and `x2` are not products, but `x^2 3^x` is one
            return self._kinds[self._place - 1] is None or self._tokens[self._place + 1] == "^"
        return self._next not in ("", "+", "-", ",", self._closings[-1], *_TIMES, *_OVER, *_GROUPS.values())

    def _power(self) -> Expression:
        value = self._atom()
        if self._take("!"):
            value = node("factorial", value)
        if self._take(r"^\circ"):
            return node("degrees", value)
        if not self._take("^"):
            return value
        tower = [value, self._exponent()]
        while len(tower) < 5 and self._take("^"):
            tower.append(self._exponent())
        value = tower.pop()
        while tower:
            value = node("power", tower.pop(), value)
        return value

    def _exponent(self) -> Expression:
        return node("negative", self._argument()) if self._take("-") else self._argument()

    def _argument(self) -> Expression:
        """Parses one token or one bracketed group, which is what a LaTeX command takes."""
        kind, token = self._kinds[self._place], self._take()
        if token in _GROUPS:
            return self.until(_GROUPS[token])
        if token in _CONSTANTS:
            return Expression("constant", text=token)
        if kind is None:
            raise _Unreadable
        return number(token) if kind == "number" else Expression("symbol", text=_name(token))

    def _atom(self) -> Expression:
        if mixed := self._mixed_number():
            return mixed
        if self._take(r"\frac"):
            return node("product", self._argument(), node("reciprocal", self._argument()))
        if self._take(r"\binom"):
            return node("binomial", self._argument(), self._argument())
        if self._take(r"\sqrt"):
            degree = self.until("]") if self._take("[") else number("2")
            return node("root", self._argument(), degree)
        if fence := self._take(*_FENCES):
            kind, closing = _FENCES[fence]
            return node(kind, self.until(closing))
        if extreme := self._take(r"\min", r"\max"):
            if (opening := self._take("(", "[")) == "":
                raise _Unreadable
            return node(extreme[1:], *self._listed(_GROUPS[opening]))
        if command := self._take(*_FUNCTIONS):
            return self._function(_FUNCTIONS[command])
        if self._is_call():
            name, _ = _name(self._take()), self._take()
            return Expression("call", tuple(self._listed(")")), name)
        return self._argument()

    def _mixed_number(self) -> Expression | None:
        whole, *fraction = self._tokens[self._place : self._place + 8]
        parts = re.fullmatch(r"\\frac\{(\d+)\}\{(\d+)\}", "".join(fraction))
        if not (whole.isdigit() and parts and 0 < int(parts[1]) < int(parts[2])):
            return None
        self._place += 8
        top, bottom = int(whole) * int(parts[2]) + int(parts[1]), parts[2]
        return node("product", number(str(top)), node("reciprocal", number(bottom)))

    def _is_call(self) -> bool:
        """Returns whether a function call comes next.

        `f(x + 1)` and `y(0)` are calls, while `a(b + c)` is a product.
        """
        name, opening, _, after = self._tokens[self._place : self._place + 4]
        is_symbol = self._kinds[self._place] == "symbol" and name not in _CONSTANTS
        return is_symbol and opening == "(" and (name.startswith("f") or after in ",)")

    def _function(self, name: str) -> Expression:
        base = self._argument() if name == "log" and self._take("_") else number("10")
        exponent = self._exponent() if self._take("^") else None
        self._closings.append(self._closings[-1])  # so that `\sin\sin\sin...` counts toward the depth
        if len(self._closings) > _MAX_DEPTH:
            raise _Unreadable
        argument = self._argument() if self._next in _GROUPS else self._bare_argument()
        self._closings.pop()
        if exponent == node("negative", number("1")):
            if f"arc{name}" not in FUNCTIONS:
                raise _Unreadable
            name, exponent = f"arc{name}", None
        if name in ("log", "lg"):
            value = node("log", argument, base)
        else:
            value = node("power", Expression("constant", text="e"), argument) if name == "exp" else node(name, argument)
        return node("power", value, exponent) if exponent else value

    def _bare_argument(self) -> Expression:
        r"""Parses a function's argument that has no brackets, such as the `2t` of `\sin 2t \cos t`."""
        is_fenced, factors = self._next in _FENCES, [self._power()]
        while not is_fenced and self._factor_follows() and self._next not in (*_FUNCTIONS, *_GROUPS, "e"):
            factors.append(self._power())
        return node("product", *factors) if len(factors) > 1 else factors[0]
