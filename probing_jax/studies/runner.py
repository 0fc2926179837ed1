"""From a study to its result: checking every part, choosing the folders, and running."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from probing_jax.activations.aligned import Aligned
from probing_jax.backend.devices import is_primary
from probing_jax.data.builtin.downloads import DatasetUnavailable
from probing_jax.data.dataset import Dataset
from probing_jax.errors import InputError
from probing_jax.models.ranks import is_rank_zero
from probing_jax.results.folder import Identity, OutputFolder, Work
from probing_jax.results.result import Result
from probing_jax.scores.records import Failure, Run
from probing_jax.settings.parsing import as_flagfile
from probing_jax.settings.study import Study
from probing_jax.settings.unused import unused_flags
from probing_jax.studies.cache_commands import manage_cache
from probing_jax.studies.distributed import speaker, start_hosts
from probing_jax.studies.dry_run import describe_needs
from probing_jax.studies.experiments.combine import check_combining
from probing_jax.studies.experiments.generate import check_generating
from probing_jax.studies.experiments.score import check_scoring, find_scorers
from probing_jax.studies.from_arrays import model_name, prepare, prepare_flags
from probing_jax.studies.from_models import models_of, prepare_models
from probing_jax.studies.sources import texts_to_score
from probing_jax.support.files import cache_root, write_atomically
from probing_jax.support.manifests import digest
from probing_jax.support.progress import Say, warn


class _Checked(NamedTuple):
    study: Study
    work: Work
    folder: OutputFolder | None
    fingerprints: Identity


def run_study(study: Study, parts: Mapping[str, Study], say: Say, home: Path | None = None) -> Result:
    """Runs a study, and then its further parts into subfolders. With no `output_dir`, a folder is chosen in `home`."""
    if study.machine.list_cache or study.machine.clear_cache:
        return Result(Run(), message=manage_cache(study.machine))
    start_hosts(study.machine)
    if cache_root(study.machine.cache_dir).is_file():
        raise InputError(
            f"The cache must be a folder, but {cache_root(study.machine.cache_dir)} is a file. Change --cache_dir."
        )
    first = _check(study, say, study.machine.output_dir, home)
    following: dict[str, _Checked] = {}
    needs: Counter[str] = Counter()
    results, failures = {}, []

    @contextmanager
    def skipping(name: str, kind: type[InputError] = InputError) -> Iterator[None]:
        try:
            yield
        except kind as error:
            say(
                f"Skipping {name}, since none of its datasets is here."
                if kind is DatasetUnavailable
                else f"Error in {name}: {error}"
            )
            failures.append(Failure(name, str(error)))
            following.pop(name, None)

    for name, part in parts.items():
        with skipping(name, DatasetUnavailable):
            following[name] = _check(part, say, first.folder.path / Path(name).stem if first.folder else None)
    if following:  # Every part's models run before any fit, since JAX keeps the GPU memory that it has used.
        _read_ahead(first)
    for name, checked in list(following.items()):
        with skipping(name):
            _read_ahead(checked)
    result = _run(first, say, needs)
    for name, checked in list(following.items()):
        say(f"\nNext: {name}")
        with skipping(name):
            results[Path(name).stem] = _run(checked, say, needs)
    message = "\n".join(filter(None, [each.message for each in (result, *results.values())]))
    return replace(
        result,
        _run=replace(result._run, failures=[*result._run.failures, *failures]),
        parts=results,
        message=f"{message}\n\n{describe_needs(needs)}" if needs else message,
        complete=not failures and all(each.complete for each in (result, *results.values())),
    )


def _check(study: Study, say: Say, path: str | Path | None, home: Path | None = None) -> _Checked:
    """Does no long work."""
    warn(*unused_flags(study))
    if path:
        OutputFolder(path, study.identity).check({})
    work = _work(study, say)
    if not path and home is None:
        return _Checked(study, work, None, {})
    fingerprints = work.fingerprints()
    folder = OutputFolder(path or _open_folder(study, fingerprints, home or Path()), study.identity)
    folder.check(fingerprints)
    return _Checked(study, work, folder, fingerprints)


def _generating(study: Study, say: Say) -> Work:
    models, has_prompts = list(models_of(study)), study.run.datasets or study.data.class_files
    prompts = texts_to_score(study, study.model.trim, say) if has_prompts else []
    if len(study.run.experiment) > 1 or len(models) != 1 or len(prompts) != 1:
        raise InputError(
            "--experiment=generate runs alone, with one model (--models) on one set of prompts (--datasets)."
        )
    return check_generating(models[0], prompts[0], study.model.sampling(study.splits.seed), study.machine.cache_dir)


def _work(study: Study, say: Say) -> Work:
    if "generate" in study.run.experiment:
        return _generating(study, say)
    if not {"score", "combine"} & set(study.run.experiment):
        if study.run.runs:
            raise InputError("--runs is for --experiment=score or --experiment=combine. Add one, or remove it.")
        return prepare_flags(study, say) if study.run.given("activations", "labels") else prepare_models(study, say)
    if len(study.run.experiment) > 1 or not study.run.runs:
        raise InputError("--experiment=score and combine each run alone, on the output folders given by --runs.")
    if study.run.experiment == ("combine",):
        return check_combining(study.run.runs)
    scorers = find_scorers(study)
    trim = bool(study.given.get("trim")) or all(scorer.settings.trim for scorer in scorers)
    return check_scoring(study, scorers, texts_to_score(study, trim, say))


def _read_ahead(checked: _Checked) -> None:
    if not checked.study.machine.dry_run and not (checked.folder and checked.folder.finished):
        checked.work.read(None)


def _run(checked: _Checked, say: Say, needs: Counter[str]) -> Result:
    study, work, folder, fingerprints = checked
    if study.machine.dry_run:
        lines = [*work.forecast(needs), *([f"Output folder: {folder.path}"] if folder else [])]
        known = Run(notes=work.warnings, failures=work.failures)
        return Result(known, message="\n".join(lines), complete=not work.failures)
    if not is_rank_zero():
        work.read(None)
        return Result(Run())

    def run(folder: OutputFolder | None) -> Result:
        if folder and is_primary() and not study.holds_objects:
            write_atomically(folder.path / "run.flags", as_flagfile(study).encode())
        result = work.run(folder)
        shown = {name: ",".join(v) if isinstance(v, tuple) else str(v) for name, v in study.identity.items()}
        return replace(result, _run=replace(result._run, settings={**result._run.settings, **shown}))

    if folder and folder.finished:
        say(f"{folder.path} already holds this run, finished. Nothing was overwritten.")
        # These store no scores.npz. The CSV of scored texts holds them escaped, and no warnings.
        scored = study.run.experiment in (("score",), ("generate",))
        result = replace(work.run(folder), folder=folder.path) if scored else folder.stored_result()
    else:
        result = folder.fill(fingerprints, run) if folder else run(None)
    if not result.message:  # which the command line prints last
        say(f"\n{result!r}")
    return result


def run_call(
    study: Study,
    datasets: Mapping[str, Dataset],
    models: Mapping[str | None, Mapping[str, Aligned]],
    sources: Mapping[str, object],
    **identity: object,
) -> Result:
    """The rest of `sweep` and `transfer`. `identity` is what else a call must share with the one that it resumes."""
    work = prepare(study, datasets, models, speaker(False), sources)
    first = next(iter(datasets))
    probes = ", ".join(study.probes_for(datasets[first].task))
    shown = {
        "recipe": study.run.recipe,
        "probes": probes,
        "seed": str(study.splits.seed),
        "repeats": str(study.splits.repeats),
    }
    identity["model"] = ", ".join(model_name(name, found) for name, found in models.items())
    identity["layers"] = next(iter(models.values()))[first].x.layers

    def run(folder: OutputFolder | None) -> Result:
        result = work.run(folder)
        return replace(result, _run=replace(result._run, settings={**shown, **result._run.settings}))

    if study.machine.output_dir is None:
        result = run(None)
    else:
        settings = {
            **shown,
            **identity,
            "controls": sorted({*study.controls.controls, *study.controls.named}),
            **study.columns_asked,
        }
        folder, fingerprints = OutputFolder(study.machine.output_dir, settings), work.fingerprints()
        folder.check(fingerprints)
        result = folder.stored_result() if folder.finished else folder.fill(fingerprints, run)
    warn(*result.warnings)
    return result


def _open_folder(study: Study, fingerprints: Identity, home: Path) -> Path:
    """The first folder of this command's that is not finished, so that it resumes or else starts afresh."""
    name = f"{'-'.join(study.run.experiment)}-{digest(study.identity)[:6]}"

    def open_to_us(path: Path) -> bool:
        folders = [OutputFolder(each, {}) for each in (path, *(path / Path(part).stem for part in study.run.also))]
        return not all(folder.finished for folder in folders) and folders[0].agrees(fingerprints)

    return next(filter(open_to_us, (home / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))))
