"""Who may read each repository of a release, and which of the user's own text it holds."""

from collections import defaultdict

from quantmill.config import matrix
from quantmill.config.models import Config
from quantmill.errors import QuantmillError
from quantmill.records import hub_names
from quantmill.records.jobs import Manifest
from quantmill.release import origin, transfer
from quantmill.system import hub_errors


def carried_corpora(config: Config) -> list[str]:
    """List the corpora whose text a release holds: the built-in ones, and those that `publish.share` names."""
    assert config.publish
    return [
        name
        for name, corpus in matrix.corpora(config).items()
        if name not in config.publish.withhold
        and (name in config.publish.share or all(source.builtin for source in corpus.sources))
    ]


def shared_tasks(config: Config) -> list[str]:
    assert config.publish
    return [
        name for name in matrix.tasks(config) if name in config.publish.share and name not in config.publish.withhold
    ]


def private_datasets(manifest: Manifest) -> list[str]:
    """List the datasets of the Hub whose names a release leaves out, which are those not seen to be public."""
    found = []
    for name in dict.fromkeys(key.partition("@")[0] for key in manifest.lock.datasets):
        try:
            with hub_errors.fetching(name, "main"):
                found += [name] if transfer.is_hidden(name, "dataset") else []
        except QuantmillError:
            found.append(name)
    return found


def repositories(manifest: Manifest) -> dict[str, str | None]:
    """Return the id of each repository with the name of its model. The catalog comes last, and has None."""
    settings = manifest.publish
    assert settings
    released = filter(hub_names.is_released, manifest.rows)
    models: dict[str, str | None] = {f"{settings.owner}/{hub_names.repo(row, settings)}": row.model for row in released}
    return models | {f"{settings.owner}/{settings.catalog}": None}


def is_private(manifest: Manifest, model: str | None) -> bool:
    """Say whether a model's repositories are private. With None this is about the catalog, which shows every model."""
    assert manifest.publish
    if manifest.publish.private is not None:
        return manifest.publish.private
    return any(origin.is_private(manifest, name) for name in ([model] if model else manifest.pins))


def visibility(manifest: Manifest, repository: str, model: str | None, *, exists: bool) -> transfer.Visibility:
    """Return what a repository needs before an upload. Others may rely on a public one, so only the config hides it."""
    assert manifest.publish
    wanted = is_private(manifest, model)
    if not exists:
        return "private" if wanted else "public"
    with hub_errors.publishing(repository):
        if transfer.is_hidden(repository):
            return "private"
    if wanted and not manifest.publish.private:
        raise QuantmillError(
            f"{repository} is public, but what would go there comes from a local or private source; set "
            "`publish.private: true` to make the repository private, or `publish.private: false` to publish openly"
        )
    return "made private" if wanted else "public"


def notice(manifest: Manifest) -> list[str]:
    """Say what a release makes public, for a user to read before anything is uploaded."""
    if not manifest.publish:
        return []
    ids = repositories(manifest)
    readers = {model: _readers(manifest, model) for model in dict.fromkeys(ids.values())}
    grouped = defaultdict(list)
    for repository, model in ids.items():
        grouped[readers[model]].append(repository)
    when = "A run uploads" if manifest.publish.upload else "`quantmill publish --yes` uploads"
    lines = [f"{when} to {', '.join(some)}, which will be {who}." for who, some in grouped.items()]
    return lines + text_notice(manifest.parsed_config())


def _readers(manifest: Manifest, model: str | None) -> str:
    assert manifest.publish
    pins = [manifest.pins[model]] if model else manifest.pins.values()
    unknown = "public only if the source is neither local, private nor gated"
    if manifest.publish.private:
        return "private"
    if manifest.publish.private is not None:
        unknown = "public, and gated if the source is"
    if any(pin.provisional for pin in pins):
        return unknown
    try:
        if is_private(manifest, model):
            return "private, as a source is local or private; `publish.private: false` changes that"
        is_gated = model and origin.gating(manifest, model, origin.read(manifest, model)[0])
    except QuantmillError:
        return f"{unknown}; the Hub could not be asked"
    return "public, with the files gated as the source's are" if is_gated else "public"


def text_notice(config: Config) -> list[str]:
    """Say which corpora and tasks the catalog's repository holds, and which it leaves out."""
    used = dict.fromkeys(name.removesuffix("@long") for name in matrix.used_corpora(config))
    own_tasks = [name for name, task in matrix.tasks(config).items() if task.include or task.data]
    carried, shared = carried_corpora(config), shared_tasks(config)
    held = [f"the text of {name}" for name in used if name in carried]
    held += [f"the YAML and file names of the task {name}" for name in own_tasks if name in shared]
    left_out = [name for name in used if name not in carried] + [name for name in own_tasks if name not in shared]
    lines = [f"The catalog holds {', '.join(['the config', *held])} and the measurements."]
    if left_out:
        lines.append(f"It leaves out the text and file names of {', '.join(left_out)}; `publish.share` releases them.")
    return lines
