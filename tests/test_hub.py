"""What makes a download skip its test, shown with a hub of our own."""

import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hub import download
from huggingface_hub import constants


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's attempts
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def of(address):
        endpoint = "http://{}:{}".format(*address)
        with pytest.raises((OSError, pytest.skip.Exception)) as raised:
            download("some/model", "model.onnx", endpoint=endpoint, cache_dir=tmp_path, token=False)
        return "skips" if raised.type is pytest.skip.Exception else "fails"

    return of


def test_no_connection_skips(outcome):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert outcome(deaf.getsockname()) == "skips"


@pytest.mark.parametrize(
    ("status", "expected"), [(503, "skips"), (200, "fails"), (401, "fails"), (403, "fails"), (404, "fails")]
)
def test_an_answer_fails_unless_the_hub_is_down(outcome, status, expected):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert outcome(server.server_address) == expected
        finally:
            server.shutdown()
