import copy

import pytest
import torch
from torch import nn

from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.tickets.magnitude_pruning import MaskEnforcer
from onnxpress.compressor.training.augmentation import augment_images
from onnxpress.compressor.training.supervised_losses import make_training_task
from onnxpress.compressor.training.trainer import Diverged, Trainer, TrainingConfig
from tests.fixtures.models import FunctionModel, build_mlp, make_blobs, make_labelled_images


def call_model(model, inputs):
    return model(*inputs)


def create_trainer(model, x, y, device="cpu", **config):
    task = make_training_task(call_model, model(x[:4]), y, None)
    return Trainer(
        model, make_tensor_dataset((x,), y), task, TrainingConfig(**{"steps": 60, "batch_size": 32} | config), 0, device
    )


def test_schedules_give_the_expected_learning_rates():
    assert [TrainingConfig(100, 1, lr=1.0).get_learning_rate(step) for step in (0, 50)] == pytest.approx([1.0, 0.5])
    steps = TrainingConfig(100, 1, lr=1.0, schedule="step", warmup=9)
    assert [steps.get_learning_rate(step) for step in (0, 4, 49, 50, 75)] == pytest.approx([0.1, 0.5, 1.0, 0.1, 0.01])


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_masked_weights_stay_zero_and_negative_weights_learn(optimizer):
    model, (x, y) = nn.Sequential(nn.Linear(16, 4)), make_blobs(256)
    model[0].weight.data = -model[0].weight.data.abs()
    mask, before = torch.rand(4, 16) > 0.5, model[0].weight.detach().clone()
    create_trainer(model, x, y, optimizer=optimizer, weight_decay=0.1).run_steps(
        0, 60, None, MaskEnforcer(model, {"0.weight": mask})
    )
    assert not model[0].weight[~mask].any()
    assert (model[0].weight != before)[mask].all()


def test_weight_decay_excludes_biases():
    model = nn.Linear(16, 4)
    weight, bias = model.weight.detach().clone(), model.bias.detach().clone()
    x, y = make_blobs(64)
    task = make_training_task(call_model, model(x), y, lambda output, labels: 0 * output.sum())
    Trainer(
        model, make_tensor_dataset((x,), y), task, TrainingConfig(5, 32, lr=0.1, weight_decay=1.0), 0, "cpu"
    ).run_steps(0, 5)
    assert torch.equal(model.bias, bias)
    assert model.weight.norm() < 0.8 * weight.norm()


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_trainer_resumes_exactly_from_its_saved_state(optimizer):
    x, y = make_labelled_images(128)
    uninterrupted = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(0.3), nn.Flatten(), nn.Linear(288, 4))
    first = create_trainer(uninterrupted, x, y, optimizer=optimizer, augment="shift")
    first.run_steps(0, 6)
    resumed = copy.deepcopy(uninterrupted)
    second = create_trainer(resumed, x, y, optimizer=optimizer, augment="shift")
    second.load_optimizer_state({name: t.clone().contiguous() for name, t in first.get_optimizer_state().items()})
    assert first.run_steps(6, 12) == second.run_steps(6, 12)
    assert torch.equal(uninterrupted[0].weight, resumed[0].weight)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_trainer_supports_view_on_channels_last(device, precision):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model = FunctionModel(
        lambda m, x: m.fc(m.conv(x).relu().view(len(x), -1)), conv=nn.Conv2d(3, 8, 3), fc=nn.Linear(288, 4)
    )
    x, y = make_labelled_images(256)
    trainer = create_trainer(model, x, y, device, precision=precision, lr=5e-3)
    trainer.run_steps(0, 40)
    assert trainer.evaluate(make_tensor_dataset((x,), y))[1].float().mean() > 0.95


def test_divergence_raises_with_the_step():
    x, y = make_blobs(256)
    with pytest.raises(Diverged, match="NaN or infinite by step"):
        create_trainer(build_mlp(16), x, y, optimizer="sgd", lr=1e6).run_steps(0, 60)


@pytest.mark.parametrize(
    ("head", "labels", "has_accuracy"),
    [
        (lambda: nn.Linear(16, 4), lambda y: y, True),
        (lambda: nn.Linear(16, 4), lambda y: y.float()[:, None], True),
        (lambda: nn.Linear(16, 4), lambda y: nn.functional.one_hot(y).float(), True),
        (lambda: nn.Sequential(nn.Linear(16, 4), nn.Softmax(1)), lambda y: y, True),
        (lambda: nn.Sequential(nn.Linear(16, 4), nn.LogSoftmax(1)), lambda y: y, True),
        (lambda: nn.Linear(16, 1), lambda y: (y == 0).long(), True),
        (lambda: nn.Sequential(nn.Linear(16, 1), nn.Sigmoid()), lambda y: (y == 0).float(), True),
        (lambda: nn.Linear(16, 1), lambda y: y / 2 - 1, False),
    ],
)
def test_loss_is_inferred_from_the_labels(head, labels, has_accuracy):
    x, y = make_blobs(256)
    trainer = create_trainer(head(), x, labels(y), lr=0.05)
    trainer.run_steps(0, 60)
    loss, is_correct = trainer.evaluate(make_tensor_dataset((x,), labels(y)))
    assert loss < 0.15
    assert is_correct.float().mean() > 0.95 if has_accuracy else is_correct is None


def test_labels_that_match_no_output_are_rejected():
    with pytest.raises(ValueError, match="has label 7, but the model's classes are 0 to 3"):
        make_training_task(call_model, torch.randn(2, 4), torch.tensor([0, 7]), None)
    with pytest.raises(ValueError, match=r"shape \(3,\), which fits none"):
        make_training_task(call_model, torch.randn(2, 4), torch.randn(2, 3), None)


def test_augmentation_shifts_within_an_eighth_and_flips_on_request():
    images = torch.zeros(400, 1, 16, 16)
    images[:, 0, 8, 3] = 1
    _, _, rows, columns = augment_images(images, flip=False).nonzero().T
    assert (set(rows.tolist()), set(columns.tolist())) == (set(range(6, 11)), set(range(1, 6)))
    assert 150 < (augment_images(images, flip=True).nonzero()[:, 3] > 8).sum() < 250
