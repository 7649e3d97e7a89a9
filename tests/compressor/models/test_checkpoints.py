import argparse

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from onnxpress.compressor.models.checkpoints import load_weights


def test_training_checkpoint_loads_and_names_its_averaged_weights(tmp_path):
    raw, averaged, model = (nn.Linear(2, 2) for _ in range(3))
    extras = {"args": argparse.Namespace(output=tmp_path), "metric": np.float64(0.5)}
    torch.save({"state_dict_ema": averaged.state_dict(), "state_dict": raw.state_dict(), **extras}, tmp_path / "a.pt")
    assert "--weights a.pt:state_dict_ema" in load_weights(model, tmp_path / "a.pt")[0]
    assert model.weight.equal(raw.weight)
    assert not load_weights(model, f"{tmp_path}/a.pt:state_dict_ema")
    assert model.weight.equal(averaged.weight)


def test_several_unusual_keys_need_a_choice(tmp_path):
    torch.save({name: nn.Linear(2, 2).state_dict() for name in ("student", "teacher")}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match=r"name one of student, teacher, as in a\.pt:student"):
        load_weights(nn.Linear(2, 2), tmp_path / "a.pt")


def test_keys_that_transformers_renames_load(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    saved, model = (transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)) for _ in range(2))
    saved.save_pretrained(tmp_path)
    load_weights(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(model.state_dict(), saved.state_dict())
    deeper = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes | {"num_hidden_layers": 2}))
    with pytest.raises(ValueError, match="do not match the model"):
        load_weights(deeper, tmp_path / "model.safetensors")
