from llm_rl.config.schema import DataConfig
from llm_rl.data.problems import load_problems, scan
from llm_rl.data.sources import Table
from reward_models import gold_answer


def from_rows(rows, needs_gold=True, **config):
    return scan(Table("rows", rows), DataConfig(**config), gold_answer, needs_gold)


def from_source(source, **config):
    config = DataConfig(train=source, **config)
    return load_problems(config.train[0], config, "data.train", "train", gold_answer, True)


def pairs(problems):
    return [(prompt.content, prompt.answer) for prompt in problems]
