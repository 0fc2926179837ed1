import base64
import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import extract
from extract import sharding
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.model import open_model

pytest.importorskip("openai")
KEY, MODEL = "sk-made-up-for-this-test", "openai:text-embedding-3-small"


def embedding(text):
    return np.random.default_rng(zlib.crc32(text.encode())).normal(size=6).astype(np.float32)


class Handler(BaseHTTPRequestHandler):
    """Enforces the documented limits with a token for every byte, and replies in reverse order."""

    def do_POST(self):
        inputs = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
        sizes = [len(text.encode()) for text in inputs]
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if len(sizes) > 2048 or max(sizes) > 8192 or sum(sizes) > 300_000 or 0 in sizes:
            status = 400
        reply = {"error": {"message": f"no, {self.headers['Authorization']}"}}
        if status == 200:
            self.server.served += inputs
            items = [{"index": i, "embedding": base64.b64encode(embedding(t)).decode()} for i, t in enumerate(inputs)]
            reply = {"data": items[::-1][: self.server.most]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses, server.served, server.most = [], [], None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_requests_keep_within_the_limits_and_replies_are_put_in_order(server, monkeypatch):
    monkeypatch.setattr(sharding, "SHARD_TEXTS", 5000)
    texts = [f"{i}" for i in range(2100)] + [f"long {i} {'x' * 8000}" for i in range(40)] + ["7", "日" * 3000]
    with pytest.warns(UserWarning, match="1 of 2142 texts were truncated"):
        x = extract.activations(MODEL, texts)
    sent = [*texts[:-1], "日" * 2730]
    np.testing.assert_array_equal(x, np.stack([embedding(text) for text in sent])[None])
    assert sorted(server.served) == sorted(set(sent))


def test_429_and_5xx_are_retried(server):
    server.statuses = [429, 500, 200, 503]
    np.testing.assert_array_equal(extract.activations(MODEL, ["a", "b"])[0], [embedding("a"), embedding("b")])
    assert not server.statuses


def test_a_failed_run_resumes_and_its_message_hides_the_key(server, monkeypatch):
    monkeypatch.setattr(sharding, "SHARD_TEXTS", 2)
    server.statuses = [200, 200, 200, 403]
    with pytest.raises(InputError, match="403") as error:
        extract.activations(MODEL, list("abcdef"))
    assert KEY not in str(error.value)
    server.served.clear()
    np.testing.assert_array_equal(extract.activations(MODEL, list("abcdef"))[0], [embedding(t) for t in "abcdef"])
    assert server.served == ["a", "e", "f"]  # the first text tells the width


@pytest.mark.slow
def test_a_child_caches_by_server_and_writes_no_key(server, tmp_path, monkeypatch):
    settings = Extraction(api_base_url=server.url, poolings=["mean"], sites=["final"])
    first = open_model(MODEL).dumps({"one": ["a", "b"]}, settings, tmp_path)["one"]["final", "mean"]
    np.testing.assert_array_equal(first[0], [embedding("a"), embedding("b")])
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    monkeypatch.delenv("OPENAI_API_KEY")
    assert extract.activations(MODEL, ["a", "b"], cache_dir=tmp_path).path == first.path
    with pytest.raises(InputError, match="OPENAI_API_KEY"):
        extract.activations(MODEL, ["a", "b"], cache_dir=tmp_path, api_base_url=f"{server.url}/other")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"site": "heads", "pooling": -2}, "site heads.*pooling -2"),
        ({"pooling": "none"}, "pooling none"),
        ({"spans": [(0, 1)]}, "spans"),
        ({"texts": [[{"role": "user", "content": "a"}]], "role": "user"}, "role.*conversations"),
        ({"quantize": "int8", "untrained": 0}, "quantize.*untrained"),
    ],
)
def test_what_an_api_cannot_do_is_refused_by_name(arguments, named, server):
    with pytest.raises(InputError, match=f"cannot serve {named}"):
        extract.activations(MODEL, **{"texts": ["a"], **arguments})
    assert not server.served


def test_a_long_text_can_lose_its_start(server):
    with pytest.warns(UserWarning, match="truncated"):
        extract.activations(MODEL, ["a" + "日" * 3000 + "b"], truncate="start")
    assert server.served == ["日" * 2730 + "b"]


@pytest.mark.filterwarnings("ignore")
def test_texts_that_are_sent_alike_are_recorded(server):
    texts = ["a" * 9000 + "x", "b", "a" * 9000 + "y"]
    assert extract.activations("openai:m", texts, api_base_url=server.url).metadata.same_input == [[0, 2]]


def test_an_empty_text_a_refused_key_and_a_short_reply_are_named(server):
    with pytest.raises(InputError, match="Row 1 of the texts is empty"):
        extract.activations(MODEL, ["a", ""])
    server.statuses = [401]
    with pytest.raises(InputError, match="refused the API key"):
        extract.activations(MODEL, ["a"])
    server.most = 1
    with pytest.raises(InputError, match="one vector for each of 2 inputs"):
        extract.activations(MODEL, ["a", "b", "c"])
