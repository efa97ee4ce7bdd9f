"""Times `llm-rl eval` with each sampler, and vLLM's own `generate` on the same prompts.

    .venv-vllm/bin/python -m benchmarks.evaluation GSM8K_TEST.jsonl

Each is timed in a fresh process, including its loading and start-up.
"""

import argparse
import json
import time
from functools import partial
from typing import Any

import llm_rl
from benchmarks.isolation import in_fresh_process
from llm_rl.config.recipe_files import load_recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.evaluation.comparisons import paired
from llm_rl.evaluation.eval_requests import evaluation_requests
from llm_rl.evaluation.scores import Scores
from llm_rl.planning.run_plan import plan_run
from llm_rl.policy.description import compute_dtype
from llm_rl.records import Row
from llm_rl.sampling.vllm import settings as vllm_settings
from llm_rl.sampling.vllm.environment import prepare_environment

MODEL, PROBLEMS, TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", 200, 256


def evaluate(data: str, backend: str) -> Row:
    """Returns the result of `llm_rl.evaluate` on one back end, with the seconds that it took."""
    overrides = [f"sampling.backend={backend}"]
    started = time.perf_counter()
    (row,) = llm_rl.evaluate(MODEL, data, limit=PROBLEMS, max_new_tokens=TOKENS, overrides=overrides).results
    return row | {"seconds": time.perf_counter() - started}


def generate(data: str) -> Row:
    """Times vLLM alone. Reading and tokenising the prompts is not timed, and nothing is decoded or graded."""
    sampling = {"prompts_per_step": 32, "group_size": 2, "max_new_tokens": TOKENS}
    settings = {"model": {"name": MODEL}, "data": {"eval": data}, "evaluation": {"limit": PROBLEMS}}
    recipe = load_recipe(settings | {"sampling": sampling})
    ranks = Ranks.join()
    plan = plan_run(recipe, trains=False)
    requests = evaluation_requests(plan.eval_prompts, recipe)
    arguments: dict[str, Any] = {"max_model_len": plan.longest_rollout, "skip_tokenizer_init": True}
    if ranks.device.type == "cpu":  # vLLM is slower on a CPU without these settings
        arguments |= vllm_settings.cpu_arguments(recipe, plan.model, ranks, plan.longest_rollout) | {"max_num_seqs": 64}
    started = time.perf_counter()
    prepare_environment()
    import vllm

    engine = vllm.LLM(MODEL, dtype=compute_dtype(recipe.model, ranks.device), **arguments)
    stop = sorted(plan.model.stop_ids)
    greedy = vllm.SamplingParams(temperature=0, max_tokens=TOKENS, stop_token_ids=stop, detokenize=False)
    outputs = engine.generate([{"prompt_token_ids": r.prompt.token_ids} for r in requests], greedy, use_tqdm=False)
    tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
    return {"seconds": round(time.perf_counter() - started, 1), "completion_tokens": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a JSON Lines file of GSM8K problems")
    parser.add_argument("--backends", nargs="+", default=["vllm", "embedded"])
    arguments = parser.parse_args()
    scores = []
    data = arguments.data
    print(json.dumps({"row": "generate"} | in_fresh_process(partial(generate, data))), flush=True)
    for backend in arguments.backends:
        row = in_fresh_process(partial(evaluate, data, backend))
        scores.append(Scores.of(row["replies"], row["main_reward"]))
        keys = ("seconds", "completion_tokens", "problems", "pass@1", "interval", "truncated")
        print(json.dumps({"row": backend} | {key: row[key] for key in keys}), flush=True)
    if len(scores) == 2:
        print(json.dumps({"row": "vllm against embedded"} | paired(scores[0], scores[1])))


if __name__ == "__main__":
    main()
