"""Trains with rewards of your own, on prompts that have no gold answer.

Run it with: python examples/own_reward.py
"""

import llm_rl

WORDS = ["river", "apple", "window", "music", "garden", "winter", "letter", "horse", "bread", "island", "clock", "rain"]


def uses_the_word(completions, word, **kwargs):
    """A reward gets any column by naming it. `word` has one value for each reply."""
    return [float(wanted in text.lower()) for text, wanted in zip(completions, word, strict=True)]


def finishes(truncated, **kwargs):
    """Pays for replies that end before the token limit."""
    return [float(not is_cut_off) for is_cut_off in truncated]


if __name__ == "__main__":
    rows = [{"prompt": f'Write a short sentence with the word "{word}".', "word": word} for word in WORDS]
    result = llm_rl.train(
        "quickstart",
        ["data.eval=null", "algorithm.kl.coef=0", "run.steps=5", "run.dir=runs/own-reward"],
        rewards=[uses_the_word, {"function": finishes, "weight": 0.5}],
        dataset=rows,
    )
    for row in result.metrics:
        print(f"step {row['step']}: word {row['reward/uses_the_word']:.0%}, finished {row['reward/finishes']:.0%}")
