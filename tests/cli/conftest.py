import sys

import pytest

from jaxsel.cli import main


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    """A function that runs a command in this process, in `tmp_path`, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxsel", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return (exit_info.value.code, *capsys.readouterr())

    return run_command
