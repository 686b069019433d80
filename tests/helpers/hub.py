"""A stand-in for the Hugging Face hub on loopback, for the real client libraries, and the paper's data to fill it with.

It serves the files of `folder/datasets/OWNER/NAME/REVISION/` and `folder/models/OWNER/NAME/REVISION/`.
A slash in a revision is written as two dashes. A revision may be a link to another, as a branch is to a commit.
"""

import hashlib
import http.server
import json
import random
import re
import shutil
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pyarrow
import pyarrow.parquet

API = re.compile(r"/api/(datasets|models)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
FILE = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+)/(resolve)/(refs/convert/\w+|[^/]+)/(.*)")


def sha(text):
    return hashlib.sha1(str(text).encode()).hexdigest()


def entry(root, path):
    kind = "directory" if path.is_dir() else "file"
    return {"type": kind, "path": path.relative_to(root).as_posix(), "oid": sha(path), "size": path.stat().st_size}


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        self.server.requests.append(f"{self.command} {self.path}")

    def reply(self, status, body=None, **headers):
        content = json.dumps({} if body is None else body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD" and "Content_Length" not in headers:
            self.wfile.write(content)

    def answer(self):
        if self.server.is_limiting:
            return self.reply(429)
        url = urlsplit(self.path)
        match = API.fullmatch(url.path) or FILE.fullmatch(url.path)
        kind, name, action, revision, inner = match.groups() if match else ("none",) * 5
        repository = self.server.folder / (kind or "models") / name
        wanted = unquote(revision or "main").replace("/", "--")
        root = next((each.resolve() for each in repository.glob("*") if wanted in (each.name, sha(each))), None)
        if root is None:
            return self.reply(404, X_Error_Code="RevisionNotFound" if repository.exists() else "RepoNotFound")
        path = root / unquote(inner or "")
        if not path.exists():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha(root))
        if action == "resolve":
            return self.send_file(path, sha(root))
        if action == "tree":
            recursive = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            return self.reply(200, [entry(root, each) for each in sorted(path.glob("**/*" if recursive else "*"))])
        if action == "paths-info":
            names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()).get("paths", [])
            return self.reply(200, [entry(root, root / each) for each in names if (root / each).exists()])
        files = [{"rfilename": entry(root, each)["path"]} for each in sorted(root.rglob("*")) if each.is_file()]
        return self.reply(200, {"id": name, "sha": sha(root), "siblings": files})

    def send_file(self, path, commit):
        self.reply(200, Content_Length=path.stat().st_size, ETag=f'"{sha(path)}"', X_Repo_Commit=commit)
        if self.command == "GET":
            with path.open("rb") as file, suppress(ConnectionError):
                shutil.copyfileobj(file, self.wfile)

    do_GET = do_HEAD = do_POST = answer


@contextmanager
def serving(folder):
    """The server. `.env` points a new process at it, with a cache of its own; `.requests` lists what was asked."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.is_limiting = Path(folder), [], False
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(server.folder / "client/huggingface"),
            "HF_HUB_CACHE": str(server.folder / "client/huggingface/hub"),
            "HF_DATASETS_CACHE": str(server.folder / "client/huggingface/datasets"),
            "HF_HUB_OFFLINE": "0",
            "XDG_CACHE_HOME": str(server.folder / "client"),
        }
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def place(folder, name):
    (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
    return path


def add_bookcorpus(folder, sentences, rows):
    """As the hub's Parquet copy has it: ten files, in groups of 1,000 rows. Returns their folder."""
    pool, rng = pyarrow.array(sentences), np.random.default_rng(0)
    for n in range(10):
        path = place(folder, f"datasets/bookcorpus/bookcorpus/refs--convert--parquet/plain_text/train/{n:04}.parquet")
        table = pyarrow.table({"text": pool.take(rng.integers(len(pool), size=(rows + n) // 10))})
        pyarrow.parquet.write_table(table, path, row_group_size=1000)
    return path.parent


def add_labels(folder, sentences, gpt2_tokenizer, count):
    """OpenAI's layout: GPT-2's ids, padded on the right. The sample with the most tokens before padding wins."""
    rng, tokens = random.Random(0), gpt2_tokenizer([" " + text for text in sentences[:5000]])["input_ids"]

    def padded(length, parts):
        return ([token for part in rng.choices(tokens, k=parts) for token in part] + [50259] * length)[:length]

    labels = []
    for _ in range(count):
        samples = [padded(24, 1) for _ in range(4)]
        best = min(range(4), key=lambda n: samples[n].count(50259))
        labels.append({"query": padded(64, 3), **{f"sample{n}": s for n, s in enumerate(samples)}, "best": best})
    path = place(folder, "datasets/vwxyzjn/lm-human-preferences/main/sentiment/offline_5k.json")
    path.write_text(json.dumps(labels))
