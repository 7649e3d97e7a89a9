"""Models that take samples of any size."""

import numpy as np
import pytest
import soundfile
import torch
import transformers
from click.testing import CliRunner
from PIL import Image
from torch import nn

import onnxpress
from onnxpress.cli.commands import main
from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Metadata
from onnxpress.runtime.random_inputs import resolve_input_shapes
from tests.fixtures.models import ResidualBlock, build_conv_net, compute_relative_error, make_smooth_images, run_file


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(64, 2, 3, padding=1)
        self.inner = nn.Sequential(nn.MaxPool2d(4), ResidualBlock(32), nn.ConvTranspose2d(32, 32, 4, 4))

    def forward(self, x):
        skip = self.stem(x).relu()
        return self.head(torch.cat([skip, self.inner(skip)], 1))


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unet")
    torch.manual_seed(0)
    for index, size in enumerate([(16, 16), (24, 16), (16, 28)] * 6):
        np.savez(directory / f"{index}.npz", x=make_smooth_images(3, size))
    model = UNet().eval()
    return directory, model, onnxpress.compress(model, directory / "m.onnx", data=directory)


def test_unet_meets_its_bound_at_an_unseen_size_and_aspect_ratio(unet):
    _, model, result = unet
    x = make_smooth_images(20, (60, 12))
    errors = run_file(result.path, x)[0] - (expected := model(x).detach().numpy())
    assert (np.sqrt(np.square(errors).mean((0, 2, 3))) / expected.std((0, 2, 3))).max() < 0.03
    assert result.bytes < 0.4 * result.original_bytes


def test_required_multiple_is_recorded_and_enforced(unet):
    session = Session(unet[2].path)
    assert session.inputs[0].axis_names == {0: "batch", 2: "height", 3: "width"}
    assert [axis.multiple for axis in Metadata.from_properties(session.metadata).axes.values()] == [4, 4]
    with pytest.raises(ValueError, match="needs a width size of a multiple of 4"):
        session([np.zeros((1, 3, 16, 18), np.float32)])


def test_bench_times_a_typical_sample(unet):
    directory, _, result = unet
    (timing,) = onnxpress.bench(result.path, data=directory, batches=[2], seconds=0.001).timings
    assert timing.shapes == {"x": (2, 3, 24, 16)}
    assert resolve_input_shapes(Session(result.path), None, None) == {"x": (1, 3, 24, 16)}


def test_speedup_works_on_a_dataset_of_several_sizes(tmp_path, mac_based_speedup):
    model, items = build_conv_net(), [make_smooth_images(1, size)[0] for size in [8, (8, 14), 12] * 12]
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=items, speedup=1.3, size="40KB")
    assert any("were removed" in note or "were dropped" in note for note in result.notes)
    assert run_file(result.path, make_smooth_images(3, (20, 10)))[0].shape == (3, 10)


def test_axis_that_the_code_fixes_falls_back_and_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Linear(8, 2)")
    arguments = "export net.py:net --input-shape 1,5,8 --dynamic-axes input:1=length,2=width -o m.onnx"
    assert "takes a width size of 8 only" in CliRunner().invoke(main, arguments, catch_exceptions=False).output
    assert run_file("m.onnx", torch.zeros(3, 11, 8))[0].shape == (3, 11, 2)


@pytest.mark.usefixtures("single_size_trial")
def test_detector_takes_any_size_and_is_judged_as_sets(tmp_path):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    sizes = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 32))}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=5, id2label={0: "a", 1: "b"}, **sizes
    )
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path / "detr")
    transformers.DetrImageProcessor(size={"shortest_edge": 24, "longest_edge": 48}).save_pretrained(tmp_path / "detr")
    (images := tmp_path / "images").mkdir()
    for index in range(12):
        pixels = np.random.default_rng(index).integers(256, size=(20 + index % 3 * 9, 30, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(images / f"{index}.png")
    result = onnxpress.compress(f"hf:{tmp_path}/detr", tmp_path / "m.onnx", data=images, size="120KB")
    assert [y.shape for y in run_file(result.path, torch.zeros(2, 3, 61, 17))] == [(2, 5, 3), (2, 5, 4)]
    assert 0 < result.accuracy.outputs["logits"]["detection_error"].value < 10
    assert onnxpress.inspect(result.path).classes == ("a", "b")


def test_speech_recognizer_reads_audio_files_of_any_rate_and_length(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    convolutions = {"conv_dim": [16] * 2, "conv_kernel": [10, 8], "conv_stride": [10, 8], "num_conv_pos_embeddings": 8}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, **convolutions)).eval()
    for part in (model, extractor := transformers.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(tmp_path / "model")
    (clips := tmp_path / "clips").mkdir()
    for index in range(10):
        noise = np.random.default_rng(index).uniform(-0.5, 0.5, (900 + 100 * index, 2))
        soundfile.write(clips / f"{index}.{'flac' if index % 2 else 'wav'}", noise, 8000)
    result = onnxpress.compress(f"hf:{tmp_path}/model", tmp_path / "m.onnx", data=clips)
    assert result.accuracy.outputs["logits"]["kl"].value < 0.01
    assert open_data_for_session(Session(result.path), clips).lengths.tolist() == [*range(1800, 3800, 200)]
    x = extractor(np.sin(np.arange(7001) / 9), sampling_rate=16000, return_tensors="pt").input_values
    assert compute_relative_error(run_file(result.path, x)[0], model(x).logits) < 0.3
