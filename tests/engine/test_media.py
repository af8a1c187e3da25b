"""The images of a request: where they may come from, their limits and their depth."""

import base64
import contextlib
import functools
import http.server
import io
import os
import struct
import threading
from urllib.parse import unquote

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.engine import in_fork
from tests.support.server import peak_growth
from tests.support.tiny_server import forked_server
from tests.support.vision_models import write_vision_model

pytestmark = pytest.mark.each_vllm

TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}"
)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@functools.cache
def blank(side):
    return encoded(Image.new("1", (side, side)))


@contextlib.contextmanager
def file_server():
    """Yields its port and the paths that it was asked for. `/to/URL` redirects."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            _, redirects, target = self.path.partition("/to/")
            self.send_response(302 if redirects else 200)
            self.send_header("Location", unquote(target))
            self.end_headers()
            self.wfile.write(blank(8))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, asked
        server.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_vision_model(folder := tmp_path_factory.mktemp("model"), "qwen3.5")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with forked_server(folder, "--enforce-eager", "--max-model-len", "256") as server:
        yield server


def ask(server, *images):
    """Each is a URL or a file's bytes."""
    urls = (
        image
        if isinstance(image, str)
        else f"data:image/png;base64,{base64.b64encode(image).decode()}"
        for image in images
    )
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
    answer = server.http.post("/v1/chat/completions", json=body | {"logprobs": True})
    assert answer.status_code in (200, 400), answer.text
    found = answer.json()
    return found["error"]["message"] if "error" in found else found["choices"][0]["logprobs"]


def test_a_private_address_is_not_fetched_under_any_spelling(server):
    with file_server() as (port, asked):
        for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]"):
            assert "--allowed-media-domains" in ask(server, f"http://{host}:{port}/")
    assert asked == []
    assert "--allowed-media-domains names others" in server.log.read_text()


def outcomes(cases, **environment):
    from vllm.exceptions import VLLMValidationError

    from vllm_plugin_lowbit.serving.requests.media import GuardedConnector

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(environment)

    def outcome(named, url):
        try:
            return GuardedConnector(allowed_media_domains=named).fetch_image(url).size
        except VLLMValidationError as error:
            return error.args[0].partition(",")[0].rpartition(" ")[2]

    return [outcome(*case) for case in cases]


def test_a_named_host_is_fetched_and_each_redirect_is_judged():
    with file_server() as (port, asked):
        name, address = f"http://localhost:{port}", f"http://127.0.0.1:{port}"
        cases = [
            (["127.0.0.1"], f"{address}/to/{address}/first"),
            (["127.0.0.1"], f"{address}/to/{name}/second"),
        ]
        assert in_fork(outcomes, cases) == [(8, 8), "localhost"]
        assert "/second" not in asked
        # This server is the proxy too, so nothing else is connected to.
        cases = [([], "http://images.invalid/third"), ([], f"{address}/fourth")]
        assert in_fork(outcomes, cases, http_proxy=address) == [(8, 8), "127.0.0.1"]
        assert asked[-1] == "http://images.invalid/third"


def test_images_past_a_limit_are_refused_before_any_is_decoded(server):
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 0, 0, 0, 0, 1, 32, len(blank(13000)), 22)
    assert ask(server, blank(8), blank(300))["content"]
    with peak_growth(psutil.Process(server.process.pid)) as growth:
        assert "at most 32 images" in ask(server, *[blank(8)] * 33)
        assert "more than 67,108,864 pixels" in ask(server, blank(8000), blank(13000))
        assert "more than 67,108,864 pixels" in ask(server, icon + blank(13000))
        assert "192,000,000 pixels together" in ask(server, *[blank(8000)] * 3)
        assert "would take 272 tokens" in ask(server, *[blank(3000)] * 17)
    assert growth() < 100e6
    assert "Failed to load image" in ask(server, blank(300)[:60])


def test_deep_greys_are_read_as_their_8_bit_twins(server):
    levels = np.random.default_rng(0).integers(11, 235, (64, 64)).astype(np.uint8)
    deep = Image.fromarray(levels.astype(np.uint16) * 257)
    expected = ask(server, encoded(Image.fromarray(levels)))
    assert expected != ask(server, encoded(Image.new("L", (64, 64), 255)))
    for kind in ("PNG", "TIFF", "PPM"):
        assert ask(server, encoded(deep, kind)) == expected
    assert ask(server, encoded(Image.fromarray(levels / np.float32(255)), "TIFF")) == expected
    assert ask(server, encoded(deep, transparency=100 * 257)) == ask(
        server, encoded(Image.fromarray(levels), transparency=100)
    )
