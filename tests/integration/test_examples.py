import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.fixtures.applications import encode_image

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
needs_node = pytest.mark.skipif(not (EXAMPLES / "node_modules").is_dir(), reason="`make test` installs the packages")


@pytest.fixture
def image_path(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(encode_image("blue", (123, 77)))
    return tmp_path / "photo.jpg"


@pytest.mark.parametrize(
    "command", [[sys.executable, "classify.py"], pytest.param(["node", "classify.js"], marks=needs_node)]
)
def test_script_prints_the_label(command, embedded_classifier, image_path):
    arguments = [*command, embedded_classifier.path, image_path]
    assert subprocess.check_output(arguments, cwd=EXAMPLES, text=True, timeout=120) == "blue\n"


@needs_node
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_page_shows_the_label_of_a_dropped_image(embedded_classifier, image_path, tmp_path):
    (tmp_path / "model.onnx").symlink_to(embedded_classifier.path)
    for name in ("index.html", "classifier.js", "node_modules"):
        (tmp_path / name).symlink_to(EXAMPLES / name)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        command = ["node", ROOT / "tests/fixtures/drop_image.mjs", shutil.which("chromium"), url, image_path]
        try:
            assert subprocess.check_output(command, text=True, timeout=180) == "blue\n"
        finally:
            server.shutdown()
