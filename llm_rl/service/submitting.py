"""Turns a request into a job for the queue. A request names things by id or by offered name, and never by path."""

import json
import re

from llm_rl.config.recipe_files import load_recipe, recipe_text
from llm_rl.config.schema import Recipe
from llm_rl.data.gym.source import OFFERED
from llm_rl.data.sources import benchmark_named
from llm_rl.records import Row
from llm_rl.service.dependencies import checkpoint_named, job_named, may_still_be_deleted
from llm_rl.service.evaluation_results import REPORT
from llm_rl.service.host import Host
from llm_rl.service.recipes import job_recipe, offered_rewards, on_offer
from llm_rl.service.refusals import Refusal
from llm_rl.service.requests import EvaluationRequest, FineTuningRequest
from llm_rl.service.results import run_of
from llm_rl.service.store import Kind, Record, Store, new_id, new_object


def fine_tuning_job(request: FineTuningRequest, host: Host, store: Store) -> tuple[Record, dict[str, str]]:
    """Returns the job's record, and the text of the files for its folder by name."""
    model = _model(request.model, "model", host, store)
    train = _data(request.training_file, "training_file", store)
    held_out = request.validation_file and _data(request.validation_file, "validation_file", store)
    recipe = job_recipe(request, model, train, held_out, host)
    shown: Row = request.model_dump(mode="json", exclude={"suffix", "seed", "hyperparameters", "integrations"}) | {
        "seed": recipe.run.seed,
        "hyperparameters": {"batch_size": recipe.sampling.prompts_per_step, "n_epochs": recipe.data.passes or "auto"},
        "integrations": [],
        "organization_id": "llm-rl",
        "user_provided_suffix": request.suffix,
        **dict.fromkeys(["fine_tuned_model", "trained_tokens", "estimated_finish"]),
    }
    if not (request.method and request.method.reinforcement.grader):  # the client's type needs a grader
        shown["method"] = {"type": "reinforcement"}
    chooses_tuning = any(re.search(r"\b(lora|lr|memory_share)\b", override) for override in request.overrides)
    private = {
        "arguments": ["train", "recipe.yaml"],
        "inputs": list(filter(None, [request.training_file, request.validation_file])),
        "fits_host": not (request.recipe or chooses_tuning),
        "base": request.model.split(":")[1] if request.model.startswith("ft:") else request.model,
        "suffix": request.suffix or "",
    }
    return _job("fine_tuning.job", "ftjob", shown, private), {"recipe.yaml": recipe_text(recipe)}


def evaluation_job(request: EvaluationRequest, host: Host, store: Store) -> Record:
    """Returns the job's record, which holds the arguments for `llm-rl eval`."""
    targets = [_target(name, host, store) for name in request.targets]
    built_in = {"arithmetic", *OFFERED}
    files = [name for name in request.data if not (name in built_in or (name[0] != "-" and benchmark_named(name)))]
    sources = [_data(name, "data", store) if name in files else name for name in request.data]
    ids = filter(None, map(job_named, request.targets))
    trained = [store.get("fine_tuning.job", job_id, "targets") for job_id in ids]
    recipes = [load_recipe(host.job_folder(job.id) / "recipe.yaml") for job in trained]
    if not (request.data or (recipes and all(recipe.data.eval or recipe.data.holdout for recipe in recipes))):
        raise Refusal(400, "Give data, a list of file ids or benchmarks: a target has no validation_file.", "data")
    for job, recipe in zip(trained, recipes, strict=True):
        files += [] if request.data else job.private["inputs"][-1:]
        if not request.rewards:
            _check_still_on_offer(recipe, host)
    arguments = ["eval", *targets, f"--json={REPORT}", *(f"--data={source}" for source in sources)]
    arguments += request.as_flags()
    if request.rewards:
        rewards = offered_rewards(request.rewards, host)
        arguments.append(f"--set=rewards={json.dumps(rewards, ensure_ascii=False)}")
    if sum(map(len, arguments)) > 20_000:  # safely under any limit on a command line
        raise Refusal(400, "The rewards' settings are over 20,000 characters.", "rewards")
    shown = request.model_dump(mode="json") | dict.fromkeys(["results", "comparisons", "notes"])
    names = dict(zip(targets + sources, request.targets + request.data, strict=True))
    names |= {f"{host.folder}/{folder}/": "" for folder in ("jobs", "files")}
    pruning = [job.id for job, recipe in zip(trained, recipes, strict=True) if _may_prune(recipe)]
    private = {"arguments": arguments, "inputs": files, "names": names}
    private["takes_turns_with"] = [job_id for job_id in pruning if job_id in request.targets]
    return _job("evaluation.job", "evaljob", shown, private)


def _may_prune(recipe: Recipe) -> bool:
    """Returns whether the run may delete checkpoints. A run that evaluates drops its best step for a better one."""
    return bool(recipe.run.keep_weights == "best" or recipe.data.eval or recipe.data.holdout)


def _check_still_on_offer(recipe: Recipe, host: Host) -> None:
    for reward in recipe.rewards:
        place = getattr(reward, "function", None) or getattr(reward, "name", None)
        if place not in (None, *host.rewards.values(), *host.models.values()):
            raise Refusal(400, "A target was trained on a reward that is no longer on offer. Name others.", "rewards")


def _job(kind: Kind, prefix: str, shown: Row, private: Row) -> Record:
    state: Row = {"status": "queued", "error": None, "finished_at": None, "result_files": []}
    return Record(new_object(kind, new_id(prefix), **shown, **state), private | {"devices": None, "restarts": 0})


def _data(file_id: str, param: str, store: Store) -> str:
    """Returns an uploaded file's path, relative to a job's folder."""
    file = store.get("file", file_id, param)
    if file.shown["purpose"] == "fine-tune-results":
        raise Refusal(400, f"{file_id} is a job's result, not data.", param)
    return f"../../{file.private['path']}"


def _target(name: str, host: Host, store: Store) -> str:
    """Returns the `llm-rl eval` target for a model name or a job id."""
    if job_named(name) != name:
        return _model(name, "targets", host, store)
    job = store.get("fine_tuning.job", name, "targets")
    if not (job.is_active or run_of(job, host).checkpoint_steps()):
        raise Refusal(400, f"{job.id} has no checkpoints to evaluate.", "targets", "not_found")
    return f"../{job.id}/run"


def _model(name: str, param: str, host: Host, store: Store) -> str:
    """Returns the `model.name` for an offered or fine-tuned model."""
    if not (named := checkpoint_named(name)):
        return on_offer(name, host.models, "model", param)
    job_id, step = named
    job = store.get("fine_tuning.job", job_id, param)
    steps = run_of(job, host).checkpoint_steps()
    if step is None and steps and job.shown["status"] == "succeeded":
        step = steps[-1]
    if step is None or step not in steps:
        raise Refusal(400, f"{job.id} has no such model. Its checkpoints are at steps {steps}.", param, "not_found")
    if job.is_active and may_still_be_deleted(job, step, host):
        message = f"{job.id} may still delete its step {step}, when a better one comes. Let it finish, or cancel it."
        raise Refusal(409, message, param, "checkpoint_not_kept")
    return f"../{job.id}/run/checkpoints/step-{step}"
