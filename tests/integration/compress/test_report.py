import html
import re
import shlex
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import onnxpress
from onnxpress.cli.commands import main
from tests.fixtures.models import make_blobs

NET = """
from torch import nn
from onnxpress import Highway
def net():
    model = nn.Sequential(nn.Linear(16, 32), Highway(32))
    model.add_module("<script>", nn.Linear(32, 4))
    return model
"""


def test_report_embeds_its_plots_and_a_command_that_reproduces_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)
    np.savez("<b> $x.npz", **dict(zip("xy", make_blobs(200), strict=True)))
    options = onnxpress.TrainOptions(curve_points=2)
    onnxpress.ticket("net.py:net", "run", data="<b> $x.npz", steps=10, method="one-shot", sparsity=0.5, options=options)
    shape = onnxpress.InputOptions(shape=(1, 16))
    result = onnxpress.compress("run", "<i>.onnx", data="<b> $x.npz", size="1MB", seed=3, inputs=shape, report="r.html")
    page, first = Path("r.html").read_text(), result.path.read_bytes()
    assert not re.search("<(b|i|script)>|https?:", page)
    assert re.findall('<img alt="(.*?)" src="data:', page) == ["The ticket", "Its training", "Highway gates"]
    assert page.count("<meter") == len(result.layers)
    result.path.unlink()
    _, *arguments = shlex.split(html.unescape(re.search("<pre>(.*)</pre>", page)[1]))
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    assert result.path.read_bytes() == first
