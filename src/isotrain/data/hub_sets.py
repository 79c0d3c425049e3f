"""A data set on the hub, as parts. Only the files of the splits that are named are fetched.

Parquet and JSON shards are fetched one by one, when they are first read. `datasets` converts any other kind.
"""

import re
import sys
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download, is_offline_mode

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

_SHARD_URL = re.compile(r"hf://datasets/(?P<name>[^@]+)@(?P<commit>[^/]+)/(?P<file>.+)")
_FIRST_ROWS = re.compile(r"[\w.]+(?:\[(?P<start>\d*):(?P<stop>\d*)\])?")
# Options of a data set's card under which `datasets` gives other rows than its files have.
_READING_OPTIONS = ("field", "columns", "filters")


class _Listing(NamedTuple):
    #: For each split, the URLs or the paths of its files.
    files: dict[str, list[str]]
    is_plain: bool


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
    terms = chosen.replace(" ", "").split("+")
    names = [term.partition("[")[0] for term in terms]
    try:
        listing = _list_files(source)
        if listing.files and chosen != "all" and (unknown := sorted(set(names) - listing.files.keys())):
            hint = suggest(unknown[0], listing.files) or "."
            raise UserError(f"{key}: {source.hub} has no split {unknown[0]!r}{hint} It has {', '.join(listing.files)}")
        if chosen == "all" or not listing.is_plain or not all(map(_FIRST_ROWS.fullmatch, terms)):
            needed = {name: files for name, files in listing.files.items() if name in names}
            return [_converted(source, chosen, needed)]
    except UserError:
        raise
    except Exception as error:  # the library has no common base class for a wrong name, subset, split or revision
        raise UserError(f"{key}: can't load {source.hub!r}: {_problem(source, error)}") from None
    parts = []
    for term, name in zip(terms, names, strict=True):
        shards = [_shard_part(url, key) for url in listing.files[name]]
        parts += shards if term == name else [_sliced(f"{source.hub} ({term})", shards, term)]
    return parts


def _problem(source: HubData, error: Exception) -> str:
    if not isinstance(error.__cause__, ImportError):
        return hub_problem(error) or brief(error)
    return (  # such as torchcodec, for a folder of recordings
        f"the datasets library lacks a package ({brief(error.__cause__)}). Install it; or fetch the files with "
        f"`hf download {source.hub} --repo-type dataset --local-dir FOLDER`, and name the folder or its table"
    )


def _list_files(source: HubData) -> _Listing:
    """Without the hub, it is the listing of the last time."""
    key = content_key("hub listing", source.hub, source.subset, source.revision)
    known = None if Path(source.hub).is_dir() else recall(key)
    if known is not None and is_offline_mode():
        return _Listing(*known)
    import datasets  # slow to import, and most runs read files

    try:
        builder = datasets.load_dataset_builder(source.hub, source.subset, revision=source.revision)
    except ConnectionError:
        if known is None:
            raise
        return _Listing(*known)
    files = {str(split): list(urls) for split, urls in (builder.config.data_files or {}).items()}
    endings = {kind_of(Path(url)) for urls in files.values() for url in urls}
    has_options = any(getattr(builder.config, option, None) for option in _READING_OPTIONS)
    is_plain = builder.name in ("parquet", "json") and endings <= {".parquet", *JSON_ENDINGS} and not has_options
    return _Listing(*remember(key, [files, is_plain and bool(files)]))


def _shard_part(url: str, key: str) -> Part:
    if not _SHARD_URL.fullmatch(url):  # `datasets` also takes a folder that is laid out like a repository
        return Part.of_file(Path(url))
    shard = _Shard(url, key)
    return Part(url, shard, shard.rows)


def _sliced(name: str, shards: list[Part], term: str) -> Part:
    """The shards after its last row are never fetched."""
    found = _FIRST_ROWS.fullmatch(term)
    assert found is not None
    start, stop = int(found["start"] or 0), int(found["stop"] or sys.maxsize)

    def rows(wanted: Collection[str], dialect: Dialect) -> Iterator[Row]:
        return islice((row for shard in shards for row in shard.rows(wanted, dialect)), start, stop)

    return Part(name, Content(start, stop, [shard.content.stamp for shard in shards]), rows, shards[0].folder)


def _converted(source: HubData, chosen: str, needed: dict[str, list[str]]) -> Part:
    import datasets

    options: dict[str, Any] = {"data_files": needed, "verification_mode": "no_checks"} if needed else {}
    dataset = datasets.load_dataset(source.hub, source.subset, split=chosen, revision=source.revision, **options)
    name, digests = (
        f"{source.hub} ({chosen})",
        [FileContent(Path(each["filename"])).digest() for each in dataset.cache_files],
    )

    def rows(wanted: Collection[str], _: Dialect) -> Iterator[Row]:
        return arrow_rows(name, dataset.with_format("arrow").iter(1024), dataset.column_names, wanted)

    return Part(name, Content(chosen, digests), rows)
