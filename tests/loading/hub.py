"""A Hub on this machine that serves one folder under any name, and notes how much of each file it sends."""

import hashlib
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(folder):
    """Yields the variables that lead a process there, and the number of whole downloads of each file."""
    downloads = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            is_there = "/resolve/" in self.path and file.is_file()
            content = file.read_bytes() if is_there else b""
            if wanted := self.headers["Range"]:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                content = content[first : last + 1]
            elif is_there and self.command == "GET":
                downloads[file.name] += 1
            self.send_response(200 if is_there else 404)
            self.send_header("X-Repo-Commit", "1" * 40)
            tag = hashlib.sha1(file.name.encode()).hexdigest()
            self.send_header(*(("ETag", f'"{tag}"') if is_there else ("X-Error-Code", "EntryNotFound")))
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint, home = f"http://127.0.0.1:{server.server_port}", str(folder.with_name("hub-cache"))
        try:
            yield {"HF_ENDPOINT": endpoint, "HF_HOME": home, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}, downloads
        finally:
            server.shutdown()
