import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import onnxpress
from tests.fixtures.models import build_conv_net, make_smooth_images
from tests.fixtures.texts import make_sentences, save_bert

SCRIPT = f"import sys, {__name__} as test; test.compress_models(*sys.argv[1:])"


@mock.patch("onnxpress.pipeline.size_search._MAX_RETRIED_WEIGHTS", 0)
@mock.patch("onnxpress.pipeline.candidate_evaluator.measure_load_cost", lambda *_: None)
def compress_models(directory, name):
    options = {"data": f"{directory}/x.npz", "weights": f"{directory}/conv.pt", "size": "30KB"}
    onnxpress.compress("tests.fixtures.models:build_conv_net", f"{directory}/conv-{name}.onnx", **options)
    onnxpress.compress(f"hf:{directory}", f"{directory}/bert-{name}.onnx", data=f"{directory}/texts.txt", size="100KB")


def test_two_processes_write_the_same_bytes(tmp_path):
    save_bert(tmp_path, num_hidden_layers=1)
    (tmp_path / "texts.txt").write_text("\n".join(make_sentences(200)))
    torch.save(build_conv_net().state_dict(), tmp_path / "conv.pt")
    np.savez(tmp_path / "x.npz", x=make_smooth_images(100))
    compress_models(tmp_path, "1")
    # Sets of names come in another order under another hash seed.
    command, env = [sys.executable, "-c", SCRIPT, tmp_path, "2"], os.environ | {"PYTHONHASHSEED": "random"}
    subprocess.run(command, check=True, env=env, cwd=Path(__file__).parents[3])
    for model in ("conv", "bert"):
        assert (tmp_path / f"{model}-1.onnx").read_bytes() == (tmp_path / f"{model}-2.onnx").read_bytes()
