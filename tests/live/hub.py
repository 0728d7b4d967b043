"""As much of the Hugging Face hub as loading a model needs, served from folders: python -m tests.live.hub ROOT PORT"""

import hashlib
import json
import re
import shutil
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

COMMIT = "0" * 40


class Hub(BaseHTTPRequestHandler):
    root: Path

    def do_GET(self):
        path = urlsplit(self.path).path
        if found := re.fullmatch(r"/api/models/([\w-]+/[\w.-]+)(?:/(revision|tree)/\w+(/.*)?)?", path):
            folder = self.root / found[1]
            if folder.is_dir() and not found[3]:
                return self.reply(200, self.listing(folder) if found[2] == "tree" else self.info(found[1], folder))
        elif found := re.fullmatch(r"/([\w-]+/[\w.-]+)/resolve/\w+/([\w.-]+)", path):
            file = self.root / found[1] / found[2]
            if file.is_file():
                self.start(200, file.stat().st_size, ETag=f'"{hashlib.sha1(bytes(file)).hexdigest()}"')
                with file.open("rb") as content:
                    return self.command == "GET" and shutil.copyfileobj(content, self.wfile)
        return self.reply(404, {}, **{"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def listing(self, folder):
        return [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": COMMIT} for f in folder.iterdir()]

    def info(self, name, folder):
        weights = folder / "model.safetensors"
        total = weights.stat().st_size // 4 if weights.exists() else 10**13  # which no server can deploy
        return {
            "id": name,
            "sha": COMMIT,
            "safetensors": {"parameters": {"F32": total}, "total": total},
            "siblings": [{"rfilename": file.name} for file in folder.iterdir()],
        }

    def reply(self, status, data, **headers):
        body = json.dumps(data).encode()
        self.start(status, len(body), **headers)
        if self.command == "GET":
            self.wfile.write(body)

    def start(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()


if __name__ == "__main__":
    Hub.root = Path(sys.argv[1])
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Hub).serve_forever()
