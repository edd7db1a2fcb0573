"""A Hub on this machine that serves folders as the commits of repositories, and notes what it is asked."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = {}  # a name -> a folder for each commit
        self.failing = set()  # the files that get a 503, or "*"
        self.pushes = {}  # a file -> the commit that lands while it is downloaded
        self.early_pushes = {}  # the same, but it lands just before
        self.requests = []  # the method and the file. Part of a file counts as "RANGE"

    def downloads(self, suffix):
        return [file for method, file in self.requests if method == "GET" and file.endswith(suffix)]


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        is_api = parts[0] == "api"
        name, file = "/".join(parts[2:4] if is_api else parts[:2]), "" if is_api else "/".join(parts[4:])
        hub.requests.append(("RANGE" if self.headers["Range"] else self.command, file))
        if {file, "*"} & hub.failing:
            return self.send(503)
        if name not in hub.repositories:
            return self.send(404, X_Error_Code="RepoNotFound")
        if self.command == "GET" and file in hub.early_pushes:
            hub.repositories[name].append(hub.early_pushes.pop(file))
        commits = {str(number + 1) * 40: Path(folder) for number, folder in enumerate(hub.repositories[name])}
        commit = next(filter(commits.get, parts), max(commits))
        if is_api:
            files = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": tag(f)}
                for f in commits[commit].iterdir()
            ]
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": each["path"]} for each in files]}
            return self.send(200, json.dumps(files if "tree" in parts else about).encode())
        if not (path := commits[commit] / file).is_file():
            return self.send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.command == "GET" and file in hub.pushes:
            hub.repositories[name].append(hub.pushes.pop(file))
        first, _, last = (self.headers["Range"] or "bytes=0-").removeprefix("bytes=").partition("-")
        content = path.read_bytes()[int(first) : int(last) + 1 if last else None]
        return self.send(206 if self.headers["Range"] else 200, content, ETag=f'"{tag(path)}"', X_Repo_Commit=commit)

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def send(self, code, content=b"", **headers):
        self.send_response(code)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


def tag(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


@contextmanager
def serving(cache):
    """Yields the Hub, and the variables that lead a process there if it has not imported huggingface_hub."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0"}
        quiet = dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "DISABLE_SAFETENSORS_CONVERSION", "HF_HUB_DISABLE_XET"), "1")
        try:
            yield hub, {**variables, **quiet, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        finally:
            hub.shutdown()
