"""Reading run.json, whichever release wrote it. Each old format has a function that upgrades it to the next."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from llm_rl.config.recipe_files import parse_yaml
from llm_rl.errors import InputError
from llm_rl.records import Row
from llm_rl.runs.history import Period

FORMAT_VERSION = 2


def read_manifest(path: Path) -> Row:
    """Returns the contents of run.json in the current format. The file is not changed."""
    try:
        manifest = json.loads(path.read_bytes())
        if (version := manifest["format"]) > FORMAT_VERSION:
            raise InputError(f"{path.parent} was written by a newer llm-rl (format {version}). Upgrade llm-rl.")
        for earlier in range(version, FORMAT_VERSION):
            manifest = _UPGRADES[earlier](manifest, path.parent)
        _add_later_settings(manifest)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} does not describe an llm-rl run. Use another folder.") from None
    return manifest | {"format": FORMAT_VERSION}


def _add_later_settings(manifest: Row) -> None:
    """Fills in the defaults of settings that are newer than the run.

    The run behaved as those defaults do, and recording them lets a resume notice another value.
    """
    manifest["identity"].setdefault("data.order", "shuffled")
    for period in manifest.get("history", []):
        period["recipe"].get("sampling", {}).setdefault("stop", [])
    if conditions := manifest.get("evaluated_under"):
        conditions["sampling"].setdefault("sampling.stop", [])


def _from_format_1(manifest: Row, folder: Path) -> Row:
    """Format 1 kept only the newest recipe, and named the starting model without a checksum."""
    identity = manifest["identity"]
    recipe_file = folder / "recipe.yaml"
    recipe = parse_yaml(recipe_file.read_bytes(), str(recipe_file)) if recipe_file.exists() else {}
    if recipe.get("sampling", {}).get("memory_share") == 0.3:  # the default then, so not the user's choice
        del recipe["sampling"]["memory_share"]
    # Its digests began with the number of rows that fitted, which is now allowed to change.
    train, held_out = (re.sub(r"\d+ rows, ", "", identity[f"the {side} data"]) for side in ("training", "evaluation"))
    period = Period(1, manifest.get("last_step"), recipe, identity["rewards"], {"the held-out data": held_out})
    return manifest | {
        "has_finished": (folder / "checkpoints" / f"step-{period.last_step}").is_dir(),
        "located_at": str(folder.resolve()),
        "identity": identity | {"the training data": train},
        "start": {"model": {"name": identity["model.name"], "as_given": recipe.get("model", {}).get("name")}},
        "history": [asdict(period)],
        "evaluated_under": {"sampling": period.settings(), "grading": period.reward_settings()},
    }


_UPGRADES: dict[int, Callable[[Row, Path], Row]] = {1: _from_format_1}
