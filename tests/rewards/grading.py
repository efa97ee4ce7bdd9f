"""Groups of made-up replies, scored by the product's grader."""

from transformers import TrainerState

from llm_rl.records import Episode, Group, Prompt
from llm_rl.rewards.building import build_rewards
from llm_rl.rewards.grader import Grader
from tests import tiny

FOUR, TWO, UNKNOWN = tiny.PIECES.index("4"), tiny.PIECES.index("2"), tiny.VOCABULARY - 1
RIGHT, WRONG = [FOUR, TWO, tiny.EOS], [TWO, tiny.EOS]


def group_of(*replies, prompt_ids=(tiny.BOS,), **columns):
    completions = [
        Episode(list(reply), [-4.0] * len(reply), "length" if reply[-1] != tiny.EOS else "end_token")
        for reply in replies
    ]
    return Group(Prompt("q", list(prompt_ids), "42", columns), completions, 0)


def score(rewards, *groups, tokenizer=None, seconds=60):
    columns = list(groups[0].prompt.columns)
    grader = Grader(build_rewards(rewards, 10), tokenizer or tiny.make_tokenizer(), columns, seconds)
    grader.prepare([group.prompt for group in groups], TrainerState())
    return grader.score(groups)
