# The hooks run the tools in .venv, so they download nothing and use the same versions as .ci/run.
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
        files: ^(jaxsel/|pyproject\.toml$)
        pass_filenames: false
      - id: import-cycles
        name: import cycles
        entry: .venv/bin/python .ci/check_import_cycles.py
        language: system
        files: ^jaxsel/
        pass_filenames: false
