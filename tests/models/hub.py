"""Made-up repositories in the cache that the fixture `hub_cache` gives."""


def snapshot(hub_cache, branch, commit):
    repository = hub_cache / "models--some--model"
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / branch).write_text(commit)
    return repository / "snapshots" / commit
