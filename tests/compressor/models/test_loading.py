import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.models.checkpoints import load_weights
from onnxpress.compressor.models.loading import load_model
from onnxpress.compressor.models.preparation import prepare_model

SOURCE = """
from torch import nn
from neighbour_of_net import WIDTH

class Net(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 2)

def build():
    return Net()

instance = Net()
number = 3
"""


@pytest.fixture
def directory(tmp_path, monkeypatch):
    (tmp_path / "user_net.py").write_text(SOURCE)
    (tmp_path / "neighbour_of_net.py").write_text("WIDTH = 7")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("spec", ["user_net.py:Net", "user_net.py:build", "user_net.py:instance", "user_net:build"])
def test_spec_loads_a_class_a_function_or_an_instance(directory, spec):
    assert load_model(spec).module.in_features == 7


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("user_net.py:missing", "no attribute 'missing'"),
        ("user_net.py:number", "gives a int, not"),
        ("user_net.py", "use file.py:name"),
        ("zoo:nothing", "lenet-300-100"),
        ("timm:nothing", "timm cannot load nothing"),
    ],
)
def test_invalid_spec_names_its_fault(directory, spec, message):
    with pytest.raises(ValueError, match=message):
        load_model(spec)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[timm\]"):
        load_model("timm:resnet18")


def test_timm_model_declares_its_preprocessing_and_classes():
    import timm

    loaded = load_model(timm.create_model("resnet18.tv_in1k"))
    recipe = prepare_model(loaded, None, InputOptions(), None, 0).preprocessing
    assert (recipe.shape, loaded.output_kind, recipe.crop_share) == (
        (3, 224, 224),
        "scores",
        0.875,
    )
    assert (len(loaded.classes), loaded.classes[1]) == (1000, "n01443537")
    assert load_model(timm.create_model("resnet18.tv_in1k", num_classes=5)).classes is None
    assert load_model(timm.create_model("resnet18.tv_in1k", num_classes=0)).output_kind == "embedding"


@pytest.mark.parametrize("child", ["layer", "module"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("state_dict_key", [None, "state_dict", "model"])
def test_wrapped_checkpoints_load(tmp_path, child, prefix, state_dict_key):
    source, target = (nn.ModuleDict({child: nn.Linear(3, 3)}) for _ in range(2))
    state = {prefix + name: tensor for name, tensor in source.state_dict().items()}
    torch.save({state_dict_key: state, "epoch": 3} if state_dict_key else state, tmp_path / "w.pt")
    load_weights(target, tmp_path / "w.pt")
    assert torch.equal(target[child].weight, source[child].weight)


def test_safetensors_with_a_tied_weight_loads(tmp_path):
    source, target = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(2))
    source[1].weight, target[1].weight = source[0].weight, target[0].weight
    safetensors.torch.save_model(source, tmp_path / "w.safetensors")
    load_weights(target, tmp_path / "w.safetensors")
    assert torch.equal(target[1].weight, source[0].weight)


def test_pickled_model_is_rejected(tmp_path):
    torch.save(nn.Linear(3, 3), tmp_path / "w.pt")
    with pytest.raises(ValueError, match="could run code"):
        load_weights(nn.Linear(3, 3), tmp_path / "w.pt")
