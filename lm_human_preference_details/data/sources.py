"""A name on the command line -> local files and their text, or a hub data set."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pooch
from charset_normalizer import from_bytes
from filelock import FileLock
from huggingface_hub import hf_hub_download
from xopen import xopen

from lm_human_preference_details.messages import UserError, brief, first_line, name_of, say

PACKAGE = Path(__file__).parents[1]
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


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def is_local(source: Source) -> bool:
    return os.path.exists(os.path.expanduser(name_of(source)))


def absolute(source: Source) -> str:
    """A name for the source that holds in any working directory."""
    return str(Path(source).expanduser().resolve()) if is_local(source) else name_of(source)


def bundled(name: str) -> str:
    """The path of a file or model of the two bundled tasks, such as mini/model. Any other name stays as it is."""
    is_ours = name.startswith(("demo/", "mini/")) and not is_local(name) and (PACKAGE / name).exists()
    return str(PACKAGE / name) if is_ours else name


def find_files(source: Source) -> list[Path] | None:
    """The source's files, downloaded if need be; None if it is for `load_dataset`. A local path always wins."""
    if not isinstance(source, str | os.PathLike):
        return None
    name, path = name_of(source), Path(os.path.expanduser(source))
    if is_local(source):
        is_saved_dataset = (path / "dataset_dict.json").exists() or any(path.glob("data-*.arrow"))
        return None if is_saved_dataset else files_in(path) if path.is_dir() else [path]
    if bundled(name) != name:
        return [Path(bundled(name))]
    if PAPER_LABELS.fullmatch(name):
        return [paper_labels(name)]
    if name.startswith(("http://", "https://")):
        return [download(name)]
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
    if any(split.startswith("train") for split in splits.values()):  # a copy of a data set
        files = [name for name in files if splits[name] in ("", "train", "training")]
    if not files:
        raise UserError(f"{folder}: no data files in this folder. Their names must end in {', '.join(SUFFIXES)}.")
    if others := sorted(map(str, set(names) - set(files))):
        say(f"{folder}: passed over {len(others)} files that are not training data: {brief(others, 600)}")
    if held_out := [str(name) for name in files if splits[name] not in ("", "train", "training")]:
        say(f"{folder}: no file is named train, so all are read, {brief(held_out, 600)} too")
    return [folder / name for name in files]


def paper_labels(name: str) -> Path:
    if name.endswith("_5k.json"):
        with suppress(Exception):  # network, access and cache errors have no common class
            return Path(hf_hub_download(PAPER_LABEL_MIRROR, name, repo_type="dataset"))
    return download(PAPER_LABEL_HOST + name)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lm-human-preference-details"


def download(url: str) -> Path:
    """Fetched once, and kept in the user's cache."""
    cache, digest = cache_folder(), hashlib.sha256(url.encode()).hexdigest()[:16]
    try:
        name = f"{digest}-{Path(urlsplit(url).path).name[-100:]}"
        with FileLock(cache / f"{name}.lock"):  # one process downloads, the others wait for it
            path = Path(pooch.create(cache, "", registry={name: None}, urls={name: url}, retry_if_failed=2).fetch(name))
            with path.open("rb") as file:
                is_web_page = re.match(rb"(?i)\s*<(!doctype html|html)", file.read(1000))
            if is_web_page:
                path.unlink()
                raise ValueError("it is a web page, not a data file")
    except (OSError, ValueError) as error:
        reason = first_line(error)
        raise UserError(f"could not download {url} ({reason}). To use a local copy, give its path.") from None
    say(f"{url}: using the copy in {path}")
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
        given = {key: value for key, value in HUB_ID.fullmatch(source).groupdict().items() if value}  # type: ignore
        return datasets.load_dataset(**{"split": "train", **HUB_DEFAULTS.get(given["path"], {}), **given})
    except Exception as error:  # the library has no common class for network, access and format errors
        raise UserError(
            f"{name_of(source)} could not be loaded as a saved or hub data set ({first_line(error)}). "
            "Give one with a train split, a list of records, or the path of a local copy."
        ) from None


def read_text(path: Path) -> str:
    """The file as text in which every line ends in a newline alone."""
    try:
        with path.open("rb") as binary, xopen(binary, "rb", threads=0) as file:
            return decode(path, file.read()).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except UserError:
        raise
    except Exception as error:  # each kind of compression has its own class
        raise UserError(f"{path} could not be read: {first_line(error)}") from None


def decode(path: Path, raw: bytes) -> str:
    is_wide = b"\0" in raw[:4096]
    if not is_wide:
        with suppress(UnicodeError):  # valid UTF-8 is no matter of judgement: the library takes "€5,£6" for cp1252
            return raw.decode()
    accepted = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"] if is_wide else ["utf_16", "cp1252"]
    match = from_bytes(raw, cp_isolation=accepted, threshold=1.0).best()
    if match is None or "\0" in str(match)[:4096] or (is_wide and not match.bom and raw.count(0) < len(raw) / 8):
        raise UserError(f"{path} is not a text file in UTF-8, UTF-16 or cp1252. If it is text, save it as UTF-8.")
    if match.encoding == "cp1252" and (word := re.search(r"\w{0,30}[^\0-\x7f][^\s,;]{0,30}", str(match))):
        advice = 'If that is wrong, save the file as UTF-8 (in a spreadsheet, "CSV UTF-8")'
        say(f"{path} is not UTF-8, and was read as cp1252: its first accented word reads {word[0]!r}. {advice}.")
    return str(match)
