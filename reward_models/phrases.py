"""The English by which a reply hedges, corrects itself, restates its task or trails off."""

import re


def _any(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_DOUBT = r"either|maybe|perhaps|possibly|probably|might|may (?:also )?be|could(?: also)? be|can also be|guess\w*"
DOUBT = _any(rf"\b(?:{_DOUBT}|candidates?|not sure|unsure|one of the following)\b")
"""Words that make even a single value a guess."""
HEDGE = _any(rf"{DOUBT.pattern}|\b(?:or|between(?=\W+\d)|options|one of|alternatively|otherwise|if not|also accept)\b")
"""Words that make two values alternatives."""
ANOTHER_GUESS = _any(rf"\b(?:or|{_DOUBT})(?:[ ,]+(?:maybe|perhaps|possibly|even|also|be|it|is|it's))*[ ,}}]*")

SECOND_THOUGHT = _any(
    r"[.!?\n]\W*(?:but |oh\W+)?(?:wait|actually|oops|no,|correction)"
    r"|\b(?:I|we) (?:made an? (?:mistake|error)|miscounted|forgot|missed|was wrong)"
    r"|\bthat(?:'s| is| was) (?:wrong|incorrect)"
)
"""Takes back an answer that is already marked. The "wrong" of "4 wrong answers" does not."""
CORRECTION = _any(
    r"\b(?:wait|actually|mistake|wrong|incorrect|oops|miscount\w*|forgot|missed)\b"
    r"|\b(?:correct\w*|error|re-?check\w*|no,)"
)
CHECK = _any(r"\b(?:(?:double-)?check\w*|verif\w+|confirm\w*|as expected|makes sense)\b")
PROGRESS = _any(r"\b(?:final\w*|therefore|thus|hence|so|then|now|gives?|total)\b")
LEAD_IN = _any(rf"{PROGRESS.pattern}|\b(?:the|answer|is|it|and|also|try|attempt|another|first|second)\b|\\[a-z]+")

TASK = _any(
    r"^\W*(?:find|compute|calculate|solve|evaluate|determine|simplify|what|how|let|suppose|first|next|step \d"
    r"|question|problem|q:)\b|\b(?:you asked|asks? (?:us|me|for)|asked to|(?:problem|question) (?:says|states|tells)"
    r"|we are (?:given|told)|(?:need|have|want|going) to (?:find|add|subtract|multiply|divide|calculate|compute|solve"
    r"|determine|know)|must still|(?:I|we)(?: cannot| can't| (?:am|are) unable|'m unable| (?:do not|don't) know))\b"
)
POSTSCRIPT = _any(
    r"^\W*(?:(?:I )?hope|let me know|feel free|is there anything|done|that's it|would you like|do you want|happy to"
    r"|if you (?:have|need|want|would)|check\b|verif|to (?:check|verify)|this (?:checks|matches))|^[^\w$\\]*$"
)
"""A sentence after the conclusion that adds nothing to it."""

EXAMPLE = _any(r"\b(?:for example|for instance|e\.g\.|such as|like this)[\s,:$]*$")
"""Words before a box that only shows the format."""

DENIAL = _any(
    r"(?:\bnot|n't|\bnever|\b(?:more|less|greater|fewer) than|(?:^\W*|\bis |\bbe )at (?:least|most))"
    r"(?: be| equal to)?\W*$"
)
ASIDE = _any(
    r"\b(?:in|(?<!sell )(?<!sells )(?<!sold )for|after(?: \w+ing(?: away| out)?)?|on|over|per|from"
    r"|(?<!left )(?<!up )with|at|(?<!total )(?<!sum )of|all|each"
    r"|(?<!need )(?<!needs )(?<!has )(?<!have )to \w+)(?: the| her| his| their)?\s+$"
)
"""Words before a number that is a detail and not the result, as in "23 marbles in 3 bags"."""
LOOSE_END = _any(
    r"\b(?:the|an?|and|or|but|to|of|is|are|we|so|then|now|by|with|from|for|that|which|while|when|because|since|plus"
    r"|minus|times|if|in)$|[-+*/=,:(\u00d7\u00f7\u2026]$|\.\.\.$"
)
NEXT_STEP = _any(r"^\W*(?:now|then),? (?:we |let's )?(?:add|subtract|multiply|divide|take|use)\b[^=]*$")
CLAUSE_END = re.compile(
    r"(?:[,;:]|\s[-\u2014(])?\s*\b(?:since|because|which|as|so|after|when|where|given|i\.e|I hope)\b|\s\((?=[a-z]{2})"
    r"|(?<=^\s[Yy]es),(?=\s\w+\s)|(?<=^\s[Nn]o),(?=\s\w+\s)"
)

_OPTION = r"(?i:option|choice|answer|ans|letter)"
CHOICE = re.compile(
    rf"(?:^\W*(?i:(?:so|thus|hence|therefore),? )?(?i:the )?"
    rf"(?i:correct |right |best |final )?{_OPTION}(?: is)?(?::| -)?"
    rf"|\b(?:is|matches|corresponds to|corresponding to|choose|select|pick|go with)(?: {_OPTION}){{1,2}}"
    r"|\b(?:choose|select|pick)) \(?([A-J])(?![\w'])(?! [a-z]{3})"
    rf"|(?<![\w'])\(?([A-J])\)? is (?:the )?(?:correct|right|best|answer)(?: {_OPTION}| one)?\W*$"
)
"""A sentence that names the option which it chooses."""
