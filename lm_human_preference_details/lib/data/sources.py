"""A name on the command line -> local files and their text, or a hub data set."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import pooch
from filelock import FileLock
from huggingface_hub import hf_hub_download

from lm_human_preference_details.lib import messages
from lm_human_preference_details.lib.data import hub
from lm_human_preference_details.lib.messages import UserError, brief, first_line, say

PACKAGE = Path(__file__).parents[2]
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt")

SPLIT = re.compile(r"(?<![a-z])(train|training|test|testing|val|valid|validation|dev|eval|holdout)(?![a-z])")

Source = Any  # a name or a path; from Python, also a list of records or a `datasets.Dataset`

PAPER_LABELS = re.compile(r"(sentiment|descriptiveness)/offline_5k\.json|(tldr|cnndm)/(offline_60k|online_45k)\.json")
PAPER_LABEL_HOST = "https://openaipublic.blob.core.windows.net/lm-human-preferences/labels/"
PAPER_LABEL_MIRROR = "vwxyzjn/lm-human-preferences"  # a hub data set with the two 5k files

HUB_ID = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(:(?P<name>[\w.-]+))?(@(?P<split>[\w.-]+))?")
HUB_DEFAULTS: dict[str, dict[str, str]] = {
    # Its loading script no longer runs, so read the hub's own Parquet copy.
    "bookcorpus/bookcorpus": {"revision": "refs/convert/parquet"},
    "abisee/cnn_dailymail": {"name": "3.0.0"},
}


def without_secrets(text: str) -> str:
    """Less the password and the query string of any URL in it: either may be a credential."""
    return re.sub(r"(?<=://)[^/\s]*@|[?#]\S*", "", text)


def name_of(source: Source) -> str:
    """What messages call the source."""
    name = messages.name_of(source)
    return without_secrets(name) if "://" in name else name


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def is_url(source: Source) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def is_local(source: Source) -> bool:
    return os.path.exists(os.path.expanduser(name_of(source)))


def absolute(source: Source) -> str:
    """A name for the source that holds in any working directory."""
    return str(Path(source).expanduser().resolve()) if is_local(source) else messages.name_of(source)


def bundled(name: str) -> str:
    """The path of a file or model of the two bundled tasks, such as mini/model. Any other name stays as it is."""
    is_ours = name.startswith(("demo/", "mini/")) and not is_local(name) and (PACKAGE / name).exists()
    return str(PACKAGE / name) if is_ours else name


def find_files(source: Source) -> list[Path] | None:
    """The source's files, downloaded if need be; None if it is for `load_dataset`. A local path always wins."""
    if not isinstance(source, str | os.PathLike):
        return None
    name = name_of(source)
    path = Path(os.path.expanduser(source))
    if is_local(source):
        is_saved_dataset = (path / "dataset_dict.json").exists() or any(path.glob("data-*.arrow"))
        return None if is_saved_dataset else files_in(path) if path.is_dir() else [path]
    if bundled(name) != name:
        return [Path(bundled(name))]
    if PAPER_LABELS.fullmatch(name):
        return [paper_labels(name)]
    if is_url(name):
        return [download(str(source))]
    if HUB_ID.fullmatch(name) and suffix_of(path) not in (*SUFFIXES, ".xlsx"):
        return None
    raise UserError(f"{name!r}: no such file or folder. Give a path, a URL, or a hub data set as owner/name.")


def files_in(folder: Path) -> list[Path]:
    """A workbook counts only where it is alone: it is often there beside its own export."""
    names = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    files = [n for n in names if suffix_of(n) in SUFFIXES and not re.match(r"(?i)readme|licen[cs]e", n.name)]
    files = files or [name for name in names if suffix_of(name) == ".xlsx"]
    splits = {name: ["", *SPLIT.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())][-1] for name in files}
    held_out = [name for name in files if splits[name] not in ("", "train", "training")]
    if any(split.startswith("train") for split in splits.values()):  # a copy of a data set
        files = [name for name in files if name not in held_out]
    elif 0 < len(held_out) < len(files):
        raise UserError(f"{folder}: {held_out[0]} looks held out, and no file is named train. Move or rename it.")
    if not files:
        raise UserError(f"{folder}: no data files in this folder. Their names must end in {', '.join(SUFFIXES)}.")
    if others := sorted(map(str, set(names) - set(files))):
        say(f"{folder}: passed over {len(others)} files that are not training data: {brief(others, 600)}")
    return [folder / name for name in files]


@hub.once
def paper_labels(name: str) -> Path:
    hub_error = None
    if name.endswith("_5k.json"):
        try:
            revision = hub.revision(PAPER_LABEL_MIRROR, "dataset")
            return Path(hf_hub_download(PAPER_LABEL_MIRROR, name, repo_type="dataset", revision=revision))
        except Exception as error:  # network, access and cache errors have no common class
            hub_error = error
    try:
        return download(PAPER_LABEL_HOST + name)
    except UserError:
        hub.check_rate_limit(name, hub_error)
        raise


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lm-human-preference-details"


def copy_of(url: str) -> Path:
    """Where its download is kept."""
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    return cache_folder() / f"{digest}-{Path(urlparse(url).path).name[-100:]}"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_copy(public_url: str, sha256: str) -> Path | None:
    """A download of this name and content, under whichever signature it was fetched."""
    name = copy_of(public_url).name.partition("-")[2]
    copies = (path for path in cache_folder().glob("*") if path.name.partition("-")[2] == name)
    return next((path for path in copies if checksum(path) == sha256), None)


def download(url: str) -> Path:
    """Fetched once, and kept in the user's cache."""
    cache = cache_folder()
    pooch.get_logger().disabled = True  # it prints the whole URL
    try:
        name = copy_of(url).name
        with FileLock(cache / f"{name}.lock"):  # one process downloads, the others wait for it
            path = Path(pooch.create(cache, "", registry={name: None}, urls={name: url}, retry_if_failed=2).fetch(name))
            with path.open("rb") as file:
                is_web_page = re.match(rb"(?i)\s*<(!doctype html|html)", file.read(1000))
            if is_web_page:  # as a sharing link gives. Kept, it would pass for plain text on every later run
                path.unlink()
                raise ValueError("it is a web page, not a data file")
    except (OSError, ValueError) as error:
        reason = without_secrets(first_line(error))
        raise UserError(f"could not download {name_of(url)} ({reason}). To use a local copy, give its path.") from None
    say(f"{name_of(url)}: using the copy in {path}")
    return path


def load_dataset(source: Source) -> Any:
    """Records as they were given, a folder of `save_to_disk`, or the hub's `owner/name[:config][@split]`."""
    if isinstance(source, list | tuple):
        return source
    import datasets  # slow to import, and files do without it

    if isinstance(source, datasets.Dataset):
        return source
    try:
        if is_local(source) or isinstance(source, datasets.DatasetDict):
            dataset = datasets.load_from_disk(absolute(source)) if is_local(source) else source
            return dataset["train"] if isinstance(dataset, dict) else dataset
        return hub_dataset(source)
    except Exception as error:  # the library has no common class for network, access and format errors
        hub.check_rate_limit(name_of(source), error)
        raise UserError(
            f"{name_of(source)} could not be loaded as a saved or hub data set ({first_line(error)}). "
            "Give one with a train split, a list of records, or the path of a local copy."
        ) from None


@hub.once
def hub_dataset(name: str) -> Any:
    import datasets

    given = {key: value for key, value in HUB_ID.fullmatch(name).groupdict().items() if value}  # type: ignore
    options = {"split": "train", **HUB_DEFAULTS.get(given["path"], {}), **given}
    options["revision"] = hub.revision(options["path"], "dataset", options.get("revision", "main"))
    return datasets.load_dataset(**options)
