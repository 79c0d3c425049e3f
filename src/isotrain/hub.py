"""Models on the Hugging Face Hub: the commit that a name stands for in a run, and why the hub can't serve one."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import auth_check, errors, hf_hub_download, is_offline_mode
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from isotrain.config import Model
from isotrain.errors import UserError, brief

#: `model.commits`: for each hub name, with its `@revision` if it has one, the commit that the run uses.
Commits = dict[str, str]

# Every model, pipeline, adapter, tokenizer or autoencoder that we can load has one of these small files.
_CONFIG_FILES = (
    *("config.json", "model_index.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json"),
    *("vae/config.json", "vqvae/config.json"),
)
_LOG_IN = "set HF_TOKEN to an access token of your account, or run `hf auth login`"
_GATED = f"it is gated. Ask for access on its page on the hub; then {_LOG_IN}"
_OFFLINE = (
    "HF_HUB_OFFLINE is set, and the hub's cache lacks files of it. Run once without HF_HUB_OFFLINE on a machine "
    "with a network, and point HF_HOME at that machine's cache or at a copy of it"
)


class Location(NamedTuple):
    """What the libraries' loaders take as the name and the `revision` of a model."""

    name: str
    #: None for a folder.
    commit: str | None = None

    def explain(self, error: BaseException) -> str:
        """Why loading from here has failed, to quote in an error of ours."""
        if (problem := hub_problem(error)) is not None:
            return problem
        if self.commit is None or not isinstance(error, OSError):
            return brief(error)
        # transformers reports weights that are gated, or that the cache lacks, as files that don't exist.
        if is_offline_mode():
            return _OFFLINE
        return _GATED if _is_gated(self.name) else brief(error)


def _is_gated(name: str) -> bool:
    try:
        auth_check(name)
    except Exception as error:  # any other answer explains nothing
        return isinstance(error, errors.GatedRepoError)
    return False


def split_revision(reference: str) -> tuple[str, str | None]:
    """`owner/name@revision` as its two parts."""
    name, _, revision = reference.partition("@")
    return name, revision or None


def is_hub_name(reference: str) -> bool:
    try:
        validate_repo_id(split_revision(reference)[0])
        return not Path(reference).exists()
    except (ValueError, OSError):
        return False


def model_reference(settings: Model) -> str:
    """`model.name`, with `model.revision` joined to it."""
    name = str(settings.name)
    if settings.revision is None or not is_hub_name(name):
        return name
    if "@" in name:
        raise UserError(f"model.revision: model.name, {name}, has a revision already; keep one")
    return f"{name}@{settings.revision}"


def hub_references(settings: Model) -> dict[str, str]:
    """The hub names in a config, by their keys."""
    names = {
        "model.name": model_reference(settings) if settings.name else None,
        "model.tokenizer": settings.tokenizer,
        "model.lora.adapter": settings.lora.adapter if settings.lora else None,
        "model.encoder": settings.encoder,
        "model.compressor.name": settings.compressor.name if settings.compressor else None,
        "model.text_encoder": settings.text_encoder,
    }
    return {key: name for key, name in names.items() if name is not None and is_hub_name(name)}


def locate(reference: str, key: str, commits: Commits, hint: str = "") -> Location:
    """A folder as it is, or a hub name at its commit. The hub is asked only if `commits` lacks it, and it is added."""
    if not is_hub_name(reference):
        return Location(reference)
    name, revision = split_revision(reference)
    if reference not in commits:
        try:
            commits[reference] = _current_commit(name, revision)
        except Exception as error:  # the hub's errors and its HTTP client's have no common base class
            problem = hub_problem(error) or brief(error)
            raise UserError(f"{key}: can't load {reference}: no folder has that name, and {problem}{hint}") from None
    return Location(name, commits[reference])


def locate_model(settings: Model, hint: str = "") -> Location:
    return locate(model_reference(settings), "model.name", settings.commits, hint)


def _current_commit(name: str, revision: str | None) -> str:
    """The cache keeps each file under its commit, so this also works offline, and through a mirror of files alone."""
    unreachable: Exception | None = None
    for file in _CONFIG_FILES:
        try:
            path = hf_hub_download(name, file, revision=revision, local_files_only=unreachable is not None)
        except errors.LocalEntryNotFoundError as error:
            unreachable = unreachable or error
        except errors.EntryNotFoundError:
            continue
        else:
            return Path(path).parents[file.count("/")].name
    raise unreachable or FileNotFoundError("the hub's repository of that name has no config.json")


def hub_problem(error: BaseException) -> str | None:
    """What is wrong and what to do, if the hub is the cause of this error. The libraries wrap its errors in theirs."""
    causes = list(_causes(error))

    def caused_by(*kinds: type[Exception]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if caused_by(errors.GatedRepoError):
        return _GATED
    if caused_by(errors.RevisionNotFoundError):
        return "the hub has no such branch, tag or commit of it. Its page on the hub lists them"
    if caused_by(errors.RepositoryNotFoundError):
        return f"the hub doesn't know it. Check the name; if it is private, {_LOG_IN}"
    if not caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        return None
    if is_offline_mode():
        return _OFFLINE
    return (
        f"the hub can't be reached ({brief(causes[-1])}), and its cache lacks files of it. Check the network; "
        "on a machine without one, point HF_HOME at a filled cache, and set HF_HUB_OFFLINE=1"
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
