import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

import onnxpress
from onnxpress.cli.commands import main
from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.seeding import derive_seed
from onnxpress.compressor.training.supervised_losses import make_training_task
from onnxpress.compressor.training.trainer import Trainer, TrainingConfig
from tests.fixtures.models import build_mlp, compute_relative_error, make_blobs, make_labelled_images, run_file

NETS = """
from torch import nn
def dense():
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
def conv():
    stages = [(nn.Conv2d(i, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for i in (3, 32)]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(32 * 64, 4))
"""
SHORT_RUN = {"data": "blobs.npz", "steps": 40, "options": onnxpress.TrainOptions(curve_points=4), "device": "cpu"}
TICKET_RUN = SHORT_RUN | {"sparsity": 0.7, "rate": 0.5, "rewind": "15it"}
EARLY_BIRD_RUN = SHORT_RUN | {"data": "patterns.npz", "method": "early-bird"}


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(NETS)
    for name, (x, y) in {"blobs": make_blobs(400), "patterns": make_labelled_images(200)}.items():
        np.savez(f"{name}.npz", x=x, y=y)
    if "plots" not in request.node.name:
        monkeypatch.setattr("onnxpress.reports.plots.plot_run", lambda run: None)
    return tmp_path


def read_tensors(path):
    return safetensors.torch.load_file(f"{path}.safetensors")


def test_train_uses_a_copy_and_holds_out_data():
    model = build_mlp(16, 32)
    before, state = model[0].weight.detach().clone(), torch.get_rng_state()
    result = onnxpress.train(model, "run", data=make_blobs(400))
    assert torch.equal(model[0].weight, before)
    assert torch.equal(torch.get_rng_state(), state)
    assert (result.samples, result.final.last_step) == (40, 1000)
    assert "40 samples of --data were held out" in result.notes[-1]
    x, y = make_blobs(500, seed=1)
    assert (result.model(x).argmax(1) == y).float().mean() > 0.95
    with pytest.raises(ValueError, match="--source"):
        onnxpress.load("run")
    assert torch.equal(onnxpress.load("run", source=build_mlp(16, 32))(x), result.model(x))


def test_train_respects_a_custom_loss_and_frozen_layers():
    model = build_mlp(16, 32)
    model[0].requires_grad_(False)
    result = onnxpress.train(
        model, "run", loss=lambda output, labels: (output - 1).square().mean(), **SHORT_RUN | {"steps": 200}
    )
    assert torch.equal(result.model[0].weight, model[0].weight)
    assert (result.model(make_blobs(50)[0]) - 1).abs().mean() < 0.2


def test_augmentation_rejects_per_pixel_labels():
    x, options = make_labelled_images(20)[0], onnxpress.TrainOptions(augment="shift")
    with pytest.raises(ValueError, match="per-pixel labels"):
        onnxpress.train(nn.Conv2d(3, 3, 1), "run", data=(x, x.argmax(1)), options=options)


def test_ticket_names_unpruned_matrices():
    model, ids = nn.Sequential(nn.Embedding(9, 8), nn.Flatten(), nn.Linear(16, 2)), torch.randint(9, (40, 2))
    result = onnxpress.ticket(model, "run", data=(ids, ids[:, 0] % 2), steps=4, method="one-shot")
    assert result.notes[-1].endswith("among the weights: 0.weight")


def test_dataset_with_random_transforms_is_not_cached():
    seen = set()

    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, i):
            x, y = super().__getitem__(i)
            return x + torch.rand(()), y

    model = build_mlp(16, 8)
    model.register_forward_pre_hook(lambda _, inputs: seen.update(inputs[0][:, 0].tolist()))
    onnxpress.train(model, "run", **SHORT_RUN | {"data": Noisy(*make_blobs(20))})
    assert len(seen) > 200


@pytest.mark.parametrize("scores", [1, 2])
def test_class_directories_train_and_the_run_stores_preprocessing(scores):
    for i in range(24):
        Path(f"images/{'cat' if i % 2 else 'dog'}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 6), (200 * (i % 2), i, 0)).save(f"images/{'cat' if i % 2 else 'dog'}/{i}.png")
    model = nn.Sequential(nn.Conv2d(3, scores, 6), nn.Flatten())
    onnxpress.train(
        model, "run", inputs=onnxpress.InputOptions(mean=[0.5], std=[0.25]), **SHORT_RUN | {"data": "images"}
    )
    onnxpress.export("run", "m.onnx", source=model)
    inspection = onnxpress.inspect("m.onnx")
    assert (inspection.classes, inspection.preprocessing.std) == (("cat", "dog"), (0.25,))
    cat, dog = run_file("m.onnx", torch.tensor([[1.1, -2, -2], [-2, -2, -2]])[:, :, None, None].repeat(1, 1, 6, 6))[0]
    assert cat[-1] < 0 < dog[-1]


def test_ticket_command_trains_controls_and_writes_plots(monkeypatch):
    line = "ticket nets.py:dense --data blobs.npz --steps 30 --sparsity 0.75 --rate 0.5 --rewind 0 -o run --json"
    result = CliRunner().invoke(main, f"{line} --control reinit --control random-mask --control-every 2".split())
    rounds = json.loads(result.stdout)["rounds"]
    assert [(round_["name"], round_["remaining"]) for round_ in rounds] == [
        ("round-00", 1),
        ("round-01", 0.5),
        *((f"round-02{control}", 0.25) for control in ("", "-random-mask", "-reinit")),
    ]
    ticket, random_mask, reinitialized = (
        onnxpress.load(path)[0].weight for path in ("run", "run/round-02-random-mask", "run/round-02-reinit")
    )
    assert torch.equal(reinitialized != 0, ticket != 0)
    assert torch.cosine_similarity(reinitialized.flatten(), ticket.flatten(), 0) < 0.5
    assert random_mask.count_nonzero() == ticket.count_nonzero()
    assert ((random_mask != 0) != (ticket != 0)).float().mean() > 0.2
    assert (
        "round-02-reinit"
        in CliRunner()
        .invoke(main, f"{line[:-7]} --control reinit --control random-mask --control-every 2".split())
        .stdout
    )
    assert CliRunner().invoke(main, ["plot", "run", "run", "-o", "both.png"]).exit_code == 0
    assert all(Image.open(path).getcolors(4) is None for path in ("run/accuracy.png", "run/learning.png", "both.png"))


def test_run_loads_from_any_directory_and_notes_its_import(directory, monkeypatch):
    result = onnxpress.ticket("nets.py:dense", "run", **TICKET_RUN)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    exported, x = onnxpress.export("../run", "m.onnx"), make_blobs(5)[0]
    assert f"{directory / 'nets.py'}:dense was imported" in exported.notes[0]
    assert compute_relative_error(run_file("m.onnx", x)[0], result.model(x)) < 1e-5

    shutil.move(directory / "nets.py", "moved.py")
    with pytest.raises(ValueError, match=r"nets\.py does not exist.*--source"):
        onnxpress.load("../run")
    common = SHORT_RUN | {"data": "../blobs.npz"}
    tuned = onnxpress.train("../run", "tuned", source="moved.py:dense", **common)
    further = onnxpress.ticket("tuned", "further", sparsity=0.8, method="one-shot", **common)
    assert torch.equal(tuned.model[0].weight != 0, result.model[0].weight != 0)
    assert [round_.remaining for round_ in further.rounds] == pytest.approx([0.3, 0.2], abs=1e-3)


def test_early_bird_run_reloads_in_a_new_process_and_writes_plots():
    result = onnxpress.ticket("nets.py:conv", "run", controls=["twin", "reinit", "random-mask"], **EARLY_BIRD_RUN)
    copy, search, pruned, *controls = result.rounds
    assert (copy.last_step, pruned.first_step, pruned.last_step) == (40, search.last_step, 40)
    assert [round_.kind for round_ in controls] == ["reinit", "random-mask"]
    assert result.model[0].out_channels + result.model[3].out_channels == 32
    assert pruned.accuracy.value > 90
    assert Path("run/mask-distance.png").is_file()
    subprocess.run([sys.executable, "-m", "onnxpress", "export", "run", "-o", "m.onnx"], check=True)
    x = make_labelled_images(3)[0]
    assert compute_relative_error(run_file("m.onnx", x)[0], result.model(x)) < 1e-4


KILLED_SCRIPT = """
import os, signal, sys, onnxpress, onnxpress.compressor.runs.executor
onnxpress.compressor.runs.executor._CHECKPOINT_SECONDS = 0
def progress(task, done, total):
    if "round-01" in task and done > 30:
        os.kill(os.getpid(), signal.SIGKILL)
onnxpress.ticket("nets.py:dense", "killed", data="blobs.npz", steps=40, sparsity=0.7, rate=0.5, rewind="15it",
                 options=onnxpress.TrainOptions(curve_points=4), device="cpu", progress=progress)
"""


def test_killed_run_resumes_to_the_same_masks():
    assert subprocess.run([sys.executable, "-c", KILLED_SCRIPT]).returncode == -signal.SIGKILL
    steps = []
    onnxpress.ticket(
        "nets.py:dense", "killed", progress=lambda task, result, _: steps.append((task[:17], result)), **TICKET_RUN
    )
    onnxpress.ticket("nets.py:dense", "whole", **TICKET_RUN)
    assert min(step for step in steps if step[0].startswith("Training")) == ("Training round-01", 32)
    for name in ("masks", "weights"):
        torch.testing.assert_close(
            read_tensors(f"killed/round-02/{name}"), read_tensors(f"whole/round-02/{name}"), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    ("model", "search", "interrupt_step"), [("dense", TICKET_RUN, 30), ("conv", EARLY_BIRD_RUN, 3)]
)
def test_interrupted_first_round_resumes_exactly(model, search, interrupt_step, monkeypatch):
    def interrupt(task, result, total):
        if task.startswith("Training") and result >= interrupt_step:
            raise KeyboardInterrupt

    monkeypatch.setattr("onnxpress.compressor.runs.executor._CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        onnxpress.ticket(f"nets.py:{model}", "stopped", progress=interrupt, **search)
    with pytest.raises(ValueError, match="no finished training yet"):
        onnxpress.load("stopped")
    resumed, uninterrupted = (
        onnxpress.ticket(f"nets.py:{model}", path, **search).model for path in ("stopped", "whole")
    )
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_custom_loop_finds_the_same_ticket():
    model, (x, y) = build_mlp(16, 32), make_blobs(128)
    options = onnxpress.TrainOptions(lr=0.01, batch_size=16, warmup="0", weight_decay=0, curve_points=1)
    actual = onnxpress.ticket(model, "run", **TICKET_RUN | {"data": (x, y), "eval_data": (x, y), "options": options})
    tickets = onnxpress.Tickets(model, 0.7, rewind=15, rate=0.5)
    task = make_training_task(lambda model, inputs: model(*inputs), model(x), y, None)
    for index, copy in enumerate(tickets):
        loop = Trainer(
            copy,
            make_tensor_dataset((x,), y),
            task,
            TrainingConfig(40, 16, lr=0.01),
            derive_seed(0, "round", index),
            "cpu",
        )
        loop.run_steps(tickets.step, 40, after_step=tickets.after_step)
    torch.testing.assert_close(tickets.model.state_dict(), actual.model.state_dict(), rtol=0, atol=0)


def test_divergence_keeps_the_last_finished_round():
    calls = iter(range(1000))

    def loss(output, labels):
        return nn.functional.cross_entropy(output, labels) * (torch.nan if next(calls) > 90 else 1)

    with pytest.raises(onnxpress.Diverged, match=r"in round-02, the loss became NaN.*keeps round-01"):
        onnxpress.ticket("nets.py:dense", "run", loss=loss, **TICKET_RUN)
    torch.testing.assert_close(onnxpress.load("run").state_dict(), read_tensors("run/round-01/weights"))


def test_run_with_other_settings_is_never_overwritten():
    first = onnxpress.train("nets.py:dense", "run", **SHORT_RUN)
    stored = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    x, y = make_blobs(400)
    x[123, 4] += 1
    for change, setting in [({"steps": 41}, "steps"), ({"seed": 1}, "seed"), ({"data": (x, y)}, "data")]:
        with pytest.raises(FileExistsError, match=rf"other settings \({setting}"):
            onnxpress.train("nets.py:dense", "run", **SHORT_RUN | change)
    Path("other.py").write_text(NETS.replace("ReLU", "GELU"))
    with pytest.raises(FileExistsError, match="model_or_loss"):
        onnxpress.train("other.py:dense", "run", **SHORT_RUN)
    with pytest.raises(FileExistsError, match="method"):
        onnxpress.ticket("nets.py:dense", "run", **SHORT_RUN)
    with pytest.raises(FileExistsError, match="not empty"):
        onnxpress.train("nets.py:dense", ".", **SHORT_RUN)
    with filelock.FileLock("run/.lock"), pytest.raises(ValueError, match="another process"):
        onnxpress.train("nets.py:dense", "run", **SHORT_RUN)
    assert onnxpress.train("nets.py:dense", "run", **SHORT_RUN).rounds == first.rounds
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == stored


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("run.json", lambda content: content[:50], "is damaged"),
        ("run.json", lambda content: content.replace(b'"format": 1', b'"format": 9'), "needs a newer onnxpress"),
        ("run.json", lambda content: content.replace(b"round-00", b"../round"), "bad name"),
        ("round-00/weights.safetensors", lambda content: content[:-9], "cannot read the weights"),
    ],
)
def test_damaged_run_is_rejected(file, damage, message):
    onnxpress.train("nets.py:dense", "run", **SHORT_RUN | {"steps": 1})
    Path("run", file).write_bytes(damage(Path("run", file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        onnxpress.load("run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sparsity 96", "sparsity must be above 0 and below 1"),
        ("--epochs 1 --steps 5", "not both"),
        ("--steps 10 --rewind 1ep", "leaves nothing of 10 steps"),
        ("--rewind soon", "a span such as"),
        ("--lr -1", "lr must be above 0"),
        ("--augment shift", "needs images"),
        ("--method early-bird", "this model has none"),
        ("--data unlabelled.npy", "has no labels"),
    ],
)
def test_invalid_options_give_one_message(options, message):
    np.save("unlabelled.npy", make_blobs(40)[0])
    result = CliRunner().invoke(main, f"ticket nets.py:dense --data blobs.npz -o run {options}".split())
    assert result.exit_code == 1
    assert message in result.stderr.splitlines()[-1]
