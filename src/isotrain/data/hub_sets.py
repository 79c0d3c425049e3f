"""A data set on the hub, as parts. Only the files of the splits that are named are fetched.

Parquet files and JSON shards are fetched one by one, when they are first read. `datasets` converts any other kind.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from os.path import relpath
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, is_offline_mode

from isotrain.caching import content_key
from isotrain.config.parts import HubData
from isotrain.config.sections import Split
from isotrain.data.json_rows import JSON_ENDINGS
from isotrain.data.memos import recall, remember
from isotrain.data.parts import Content, FileContent, Part
from isotrain.data.rows import Dialect, Row, Span
from isotrain.data.streams import kind_of
from isotrain.data.tables import arrow_rows, read_file
from isotrain.errors import UserError, brief, suggest
from isotrain.hub_errors import hub_problem
from isotrain.terminal import log

_SHARD_URL = re.compile(r"hf://datasets/(?P<name>[^@]+)@(?P<commit>[^/]+)/(?P<file>.+)")
# A split, or a slice of it that doesn't depend on its length.
_FROM_THE_START = re.compile(r"[^\[]+(?:\[(?P<start>\d*):(?P<stop>\d*)\])?")
# Options of a data set's card under which `datasets` gives other rows than its files have.
_READING_OPTIONS = ("field", "columns", "filters")


class _Shard(Content):
    size = 2**28  # a usual one's; only fetching it would tell

    def __init__(self, url: str, key: str) -> None:
        super().__init__(url)  # which names a commit
        self._url, self._key = url, key

    @cached_property
    def _file(self) -> FileContent:
        found = _SHARD_URL.fullmatch(self._url)
        assert found is not None
        try:
            path = hf_hub_download(found["name"], found["file"], repo_type="dataset", revision=found["commit"])
        except Exception as error:  # the network's errors have no common base class
            raise UserError(f"{self._key}: can't fetch {self._url}: {hub_problem(error) or brief(error)}") from None
        return FileContent(Path(path))

    def digest(self) -> str:
        return self._file.digest()

    def spans(self, encoding: str | None) -> list[Span]:
        return self._file.spans(encoding)

    def rows(self, wanted: Collection[str], dialect: Dialect) -> Iterator[Row]:
        return read_file(self._file.path, wanted, dialect)


def hub_parts(source: HubData, split: Split) -> list[Part]:
    chosen, key = source.split or split, f"data.{split}.hub"
    try:
        splits = _asking_hub(source, "splits", lambda: _list_splits(source))
        if not splits:
            return [_from_datasets_cache(source, chosen)]
        terms = list(splits) if chosen == "all" else chosen.replace(" ", "").split("+")
        return [part for term in terms for part in _parts_of_split(source, splits, term, key)]
    except UserError:
        raise
    except Exception as error:  # the library has no common base class for a wrong name, subset, split or revision
        raise UserError(f"{key}: can't load {source.hub!r}: {_problem(source, error)}") from None


def _problem(source: HubData, error: Exception) -> str:
    if not isinstance(error.__cause__, ImportError):
        return hub_problem(error) or brief(error)
    return (  # such as torchcodec, for a folder of recordings
        f"the datasets library lacks a package ({brief(error.__cause__)}). Install it; or fetch the files with "
        f"`hf download {source.hub} --repo-type dataset --local-dir FOLDER`, and name the folder or its table"
    )


def _asking_hub(source: HubData, question: str, ask: Callable[[], Any]) -> Any:
    """Without the hub, the answer is that of the last time. It is kept under HF_HOME, to travel with the files."""
    if Path(source.hub).is_dir():
        return ask()
    key, folder = (
        content_key(question, source.hub, source.subset, source.revision),
        Path(constants.HF_ASSETS_CACHE, "isotrain"),
    )
    known = recall(key, folder)
    if known is not None and is_offline_mode():
        return known
    try:
        answer = ask()
    except Exception as error:
        if known is None:
            raise
        log.warning(f"Can't get {source.hub} from the hub ({brief(error)}), so the files fetched earlier are used.")
        return known
    return remember(key, answer, folder) if answer else known


def _list_splits(source: HubData) -> dict[str, dict[str, Any]]:
    """For each, its `files`, and whether they `are_plain`. Empty if `datasets` has fallen back on its cache."""
    import datasets  # slow to import, and most runs read files

    builder = datasets.load_dataset_builder(source.hub, source.subset, revision=source.revision)
    has_options = any(getattr(builder.config, option, None) for option in _READING_OPTIONS)
    splits = {}
    for name, files in (builder.config.data_files or {}).items():
        endings = {kind_of(Path(url)) for url in files}
        # Converting a lone JSON file costs little, and `datasets` takes more shapes of it than we do.
        are_plain = endings == {".parquet"} or (endings <= set(JSON_ENDINGS) and len(files) > 1)
        splits[str(name)] = {"files": list(files), "are_plain": are_plain and not has_options}
    return splits


def _parts_of_split(source: HubData, splits: dict[str, dict[str, Any]], term: str, key: str) -> list[Part]:
    """`term` is a split's name, perhaps with a slice."""
    name = term.partition("[")[0]
    if name not in splits:
        raise UserError(
            f"{key}: {source.hub} has no split {name!r}{suggest(name, splits) or '.'} It has {', '.join(splits)}"
        )
    if splits[name]["are_plain"] and (found := _FROM_THE_START.fullmatch(term)):
        shards = [_shard_part(url, key) for url in splits[name]["files"]]
        start, stop = int(found["start"] or 0), int(found["stop"] or sys.maxsize)
    else:
        import datasets

        paths, length = _asking_hub(source, f"converted {name}", lambda: _convert(source, name, splits[name]["files"]))
        shards = [Part.of_file(Path(datasets.config.HF_DATASETS_CACHE, path)) for path in paths]
        [bounds] = datasets.ReadInstruction.from_spec(term).to_absolute({name: length})
        start, stop = bounds.from_, bounds.to
    # Paths in a row are relative to the current folder, and not to a cache.
    shards = [replace(shard, folder=Path()) for shard in shards]
    return shards if term == name else [_sliced(f"{source.hub} ({term})", shards, start, stop)]


def _shard_part(url: str, key: str) -> Part:
    if not _SHARD_URL.fullmatch(url):  # `datasets` also takes a folder that is laid out like a repository
        return Part.of_file(Path(url))
    shard = _Shard(url, key)
    return Part(url, shard, shard.rows)


def _sliced(name: str, shards: list[Part], start: int, stop: int) -> Part:
    """The shards after its last row are never fetched, so the hub's are known by their URLs."""
    identities = [shard.content.stamp if isinstance(shard.content, _Shard) else shard.digest for shard in shards]

    def rows(wanted: Collection[str], dialect: Dialect) -> Iterator[Row]:
        return islice((row for shard in shards for row in shard.rows(wanted, dialect)), start, stop)

    return Part(name, Content(start, stop, identities), rows)


def _convert(source: HubData, name: str, files: list[str]) -> tuple[list[str], int]:
    """The Arrow files of one split, within the cache of `datasets`, and its number of rows."""
    import datasets

    dataset = datasets.load_dataset(
        source.hub,
        source.subset,
        data_files={name: files},
        split=name,
        revision=source.revision,
        verification_mode="no_checks",
        keep_in_memory=False,
    )
    return [relpath(each["filename"], datasets.config.HF_DATASETS_CACHE) for each in dataset.cache_files], len(dataset)


def _from_datasets_cache(source: HubData, chosen: str) -> Part:
    """Without the hub, for a data set that another program, or an earlier isotrain, has loaded."""
    import datasets

    dataset = datasets.load_dataset(source.hub, source.subset, split=chosen, revision=source.revision)
    name = f"{source.hub} ({chosen})"
    digests = [FileContent(Path(each["filename"])).digest() for each in dataset.cache_files]

    def rows(wanted: Collection[str], _: Dialect) -> Iterator[Row]:
        return arrow_rows(name, dataset.with_format("arrow").iter(1024), dataset.column_names, wanted)

    return Part(name, Content(chosen, digests), rows)
