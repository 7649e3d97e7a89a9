import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.sources import open_data
from onnxpress.runtime.metadata import Metadata

X, Y = torch.arange(20.0).view(10, 2), torch.arange(10)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


FORMS = {
    "tuple": (X, Y),
    "arrays": (X.numpy(), Y.numpy()),
    "dict": {"x": X, "label": Y},
    "dataset": TensorDataset(X, Y),
    "list of dicts": [{"image": x, "label": int(y), "path": "a.png"} for x, y in zip(X, Y, strict=True)],
    "loader": DataLoader(TensorDataset(X, Y), batch_size=3, shuffle=True),
    "sampled loader": DataLoader(TensorDataset(X, Y), batch_size=3, sampler=SubsetRandomSampler(range(10))),
    "stream": Stream(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_source_type_gives_the_same_samples(form):
    dataset = open_data(FORMS[form], ["x"], 1, InputOptions(), Metadata())
    batch = dataset.read_head(99)
    assert (dataset.sample_count, sorted(batch.labels)) == (10, Y.tolist())
    np.testing.assert_array_equal(batch.inputs[0], X[batch.labels])


def test_labels_follow_the_required_inputs():
    batch = open_data(TensorDataset(X, -X, Y), ["a", "b"], 2, InputOptions(), Metadata()).read_head(10)
    np.testing.assert_array_equal(batch.inputs, [X, -X])
    np.testing.assert_array_equal(batch.labels, Y)


def test_python_file_provides_a_dataset(tmp_path):
    (tmp_path / "d.py").write_text("import torch\ndef data(): return torch.utils.data.TensorDataset(torch.ones(5, 2))")
    assert open_data(f"{tmp_path}/d.py:data", ["x"], 1, InputOptions(), Metadata()).sample_count == 5


def test_endless_stream_is_rejected(monkeypatch):
    monkeypatch.setattr("onnxpress.compressor.data.torch_datasets.MAX_STREAMED_BYTES", 1000)
    with pytest.raises(ValueError, match="more than 1,000 bytes"):
        open_data(iter(lambda: X, None), ["x"], 1, InputOptions(), Metadata())
