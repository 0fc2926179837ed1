import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from probing_jax.data.builtin.catalog import FILES
from probing_jax.data.builtin.downloads import DatasetUnavailable, PublishedFile, fetch
from probing_jax.data.loading import load_dataset, missing_files
from probing_jax.errors import InputError

CONTENT = b"statement,label,city\nRome is in Italy.,1,Rome\nRome is in Peru.,0,Rome\n"


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        body = {"/cut": CONTENT[:20], "/changed": CONTENT.upper(), "/hello": b"hello\n"}.get(self.path, CONTENT)
        self.send_response(404 if self.path == "/gone" else 200)
        self.send_header("Content-Type", "text/html" if self.path == "/login" else "text/plain")
        self.send_header("Content-Length", len(CONTENT if self.path == "/cut" else body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    """Publishes `cities` on the loopback interface."""
    pytest.importorskip("pooch")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.requests, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        file = PublishedFile("cities/cities.csv", f"{server.url}/ok", len(CONTENT), hashlib.sha256(CONTENT).hexdigest())
        monkeypatch.setitem(FILES, "cities", [file])
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def files_in(folder):
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def test_a_missing_file_is_announced_and_downloaded_once(server, tmp_path):
    assert [file.size for file in missing_files("cities", data_dir=tmp_path / "new")] == [len(CONTENT)]
    for _ in range(2):
        assert load_dataset("cities", data_dir=tmp_path / "new").labels.tolist() == [1, 0]
    assert (server.requests, files_in(tmp_path)) == (1, ["new/cities/cities.csv"])
    assert missing_files("cities", data_dir=tmp_path / "new") == []
    (tmp_path / "own").touch()
    assert (tmp_path / "new/cities/cities.csv").stat().st_mode == (tmp_path / "own").stat().st_mode


def test_a_read_only_folder_sends_the_download_to_the_cache(server, tmp_path):
    (tmp_path / "fixed").mkdir(mode=0o555)
    for _ in range(2):
        assert len(load_dataset("cities", data_dir=tmp_path / "fixed")) == 2
    assert (server.requests, files_in(tmp_path)) == (1, ["cache/data/cities/cities.csv"])


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/cut", "Connection broken|broke off"),
        ("/hello", "broke off after 6 of 70"),
        ("/changed", "wrong hash"),
        ("/gone", "404"),
        ("/login", "web page"),
    ],
)
def test_a_bad_download_leaves_nothing(server, tmp_path, path, cause):
    with pytest.raises(DatasetUnavailable, match=cause):
        fetch(replace(FILES["cities"][0], url=server.url + path), [tmp_path])
    assert files_in(tmp_path) == []


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_nothing(server, tmp_path, monkeypatch, fault):
    def fail(descriptor):
        raise fault

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(DatasetUnavailable if isinstance(fault, OSError) else KeyboardInterrupt):
        load_dataset("cities", data_dir=tmp_path)
    assert files_in(tmp_path) == []


def test_gits_hash_is_checked(server, tmp_path):
    # As printed by `echo hello | git hash-object --stdin`.
    file = PublishedFile("a", f"{server.url}/hello", git_blob="ce013625030ba8dba906f756967f9e9ca394464a")
    assert fetch(file, [tmp_path]) == (tmp_path / "a", [])
    with pytest.raises(DatasetUnavailable, match="wrong hash"):
        fetch(replace(file, path="b", url=f"{server.url}/ok"), [tmp_path])


def test_a_changed_local_file_is_refused_and_kept(server, tmp_path, write):
    path = write("cities/cities.csv", CONTENT[:-25])
    with pytest.raises(InputError, match="not the published file"):
        load_dataset("cities", data_dir=tmp_path)
    assert path.read_bytes() == CONTENT[:-25]
