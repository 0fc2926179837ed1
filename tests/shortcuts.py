"""Fixtures that spare a test the seconds of what it does not check: a new process, and the report's figures."""

import pytest


def run_models_here(patch):
    from extract import tasks

    def run(task, model, settings, arguments):
        return tasks.run(task, model, None, settings, **arguments)

    patch.setattr("probing_jax.models.model.run_in_child", run)


@pytest.fixture
def no_child(monkeypatch):
    run_models_here(monkeypatch)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("probing_jax.report.page.charts", lambda *_, **__: [])


@pytest.fixture
def command(no_child, tmp_path, monkeypatch, capsys):
    """The command line in this process, in an empty folder. Returns what it printed."""
    from probing_jax.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*flags, status=0):
        returned, text = main(list(map(str, flags))), "".join(capsys.readouterr())
        assert returned == status, text[-3000:]
        return text

    return run
