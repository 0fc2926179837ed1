"""From a study to its result: checking every part, choosing the folders, and running. Both ways in end here."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from probing_jax.data.builtin.downloads import DatasetUnavailable
from probing_jax.errors import InputError
from probing_jax.experiments.combine import check_combining
from probing_jax.experiments.score import check_scoring, find_scorers
from probing_jax.flags.parsing import as_flagfile
from probing_jax.flags.relevance import unused_flags
from probing_jax.flags.study import Study
from probing_jax.models.ranks import is_rank_zero
from probing_jax.outputs.folder import FORMAT_VERSION, Identity, OutputFolder, Work
from probing_jax.outputs.result import Result
from probing_jax.scores.records import Failure, Run
from probing_jax.scores.storage import load_run
from probing_jax.studies.forecast import describe_needs
from probing_jax.studies.housekeeping import manage_cache
from probing_jax.studies.probing import check_models
from probing_jax.studies.sources import texts_to_score
from probing_jax.studies.stored import check_stored
from probing_jax.studies.together import start_hosts
from probing_jax.support.files import cache_root, write_atomically
from probing_jax.support.manifests import digest
from probing_jax.support.progress import Say, warn
from probing_jax.train.devices import is_primary


class _Checked(NamedTuple):
    study: Study
    work: Work
    folder: OutputFolder | None
    fingerprints: Identity


def conduct(study: Study, parts: Mapping[str, Study], say: Say, home: Path | None = None) -> Result:
    """Runs a study, and then its further parts into subfolders. With no `output_dir`, a folder is chosen in `home`."""
    if study.list_cache or study.clear_cache:
        return Result(Run(), message=manage_cache(study))
    start_hosts(study)
    if cache_root(study.cache_dir).is_file():
        raise InputError(
            f"The cache must be a folder, but {cache_root(study.cache_dir)} is a file. Change --cache_dir."
        )
    first = _check(study, say, study.output_dir, home)
    following, failures = {}, []
    for name, part in parts.items():
        path, begun = (first.folder.path / Path(name).stem, first.folder.begun_in) if first.folder else (None, 0)
        try:
            following[name] = _check(part, say, path, begun_in=begun)
        except DatasetUnavailable as error:
            say(f"Skipping {name}, since none of its datasets is here.")
            failures.append(Failure(name, str(error)))
    needs: Counter[str] = Counter()
    result, results = _run(first, say, needs), {}
    for name, checked in following.items():
        say(f"\nNext: {name}")
        try:
            results[Path(name).stem] = _run(checked, say, needs)
        except InputError as error:
            say(f"Error in {name}: {error}")
            failures.append(Failure(name, str(error)))
    message = "\n".join(filter(None, [each.message for each in (result, *results.values())]))
    return replace(
        result,
        _run=replace(result._run, failures=[*result._run.failures, *failures]),
        parts=results,
        message=f"{message}\n\n{describe_needs(needs)}" if needs else message,
        complete=not failures and all(each.complete for each in (result, *results.values())),
    )


def _check(
    study: Study, say: Say, path: str | Path | None, home: Path | None = None, begun_in: int = FORMAT_VERSION
) -> _Checked:
    """Does no long work."""
    warn(*unused_flags(study))
    if path:
        OutputFolder(path, study.identity).check({})
    elif home is None:
        study.require_folder_for_refit()
    work = _work(study, say)
    if not path and home is None:
        return _Checked(study, work, None, {})
    fingerprints = work.fingerprints()
    folder = OutputFolder(path or _open_folder(study, fingerprints, home or Path()), study.identity, begun_in)
    folder.check(fingerprints)
    return _Checked(study, work, folder, fingerprints)


def _work(study: Study, say: Say) -> Work:
    if not {"score", "combine"} & set(study.experiment):
        if study.runs:
            raise InputError("--runs is for --experiment=score or --experiment=combine. Add one, or remove it.")
        return check_stored(study, say) if study.given("activations", "labels") else check_models(study, say)
    if len(study.experiment) > 1 or not study.runs:
        raise InputError("--experiment=score and combine each run alone, on the output folders given by --runs.")
    if study.experiment == ("combine",):
        return check_combining(study)
    scorers = find_scorers(study)
    trim = study.trim or all(scorer.settings.trim for scorer in scorers)
    return check_scoring(study, scorers, texts_to_score(study, trim, say))


def _run(checked: _Checked, say: Say, needs: Counter[str]) -> Result:
    study, work, folder, fingerprints = checked
    if study.dry_run:
        lines = [*work.forecast(needs), *([f"Output folder: {folder.path}"] if folder else [])]
        known = Run(notes=work.warnings, failures=work.failures)
        return Result(known, message="\n".join(lines), complete=not work.failures)
    if not is_rank_zero():
        work.assist()
        return Result(Run())

    def run(folder: OutputFolder | None) -> Result:
        if folder and folder.finished:
            say(f"{folder.path} already holds this run, finished. Nothing was overwritten.")
            if study.experiment != ("score",):  # Whose CSV holds texts escaped, and no warnings.
                return Result(load_run(folder.path))
        elif folder and is_primary() and not study.holds_objects:
            write_atomically(folder.path / "run.flags", as_flagfile(study).encode())
        result = work.run(folder)
        shown = {name: ",".join(v) if isinstance(v, tuple) else str(v) for name, v in study.identity.items()}
        return replace(result, _run=replace(result._run, settings={**result._run.settings, **shown}))

    result = folder.fill(fingerprints, run) if folder else run(None)
    say(f"\n{result!r}")
    return result


def _open_folder(study: Study, fingerprints: Identity, home: Path) -> Path:
    """The first folder of this command's that is not finished, so that it resumes or else starts afresh."""
    name = f"{'-'.join(study.experiment)}-{digest(study.identity)[:6]}"

    def open_to_us(path: Path) -> bool:
        folders = [OutputFolder(each, {}) for each in (path, *(path / Path(part).stem for part in study.also))]
        return not all(folder.finished for folder in folders) and folders[0].agrees(fingerprints)

    return next(filter(open_to_us, (home / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))))
