# The hooks use the tools that `make install` puts in .venv, so their versions are those of `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^(llm_rl/|reward_models/|pyproject\.toml$)
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(llm_rl|reward_models|benchmarks)/.*\.py$
        pass_filenames: false
