import functools
import json
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from click.testing import CliRunner

import onnxpress
from onnxpress.cli.commands import main
from onnxpress.exporters.generative.graphs import export_graphs
from onnxpress.exporters.generative.verification import check_generation
from onnxpress.exporters.targets.target import TARGETS
from onnxpress.runtime.generation.greedy import pad_left
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from onnxpress.runtime.validation import CheckFailed
from tests.fixtures.generative_models import FRAME_COUNT, MEL_BIN_COUNT, WINDOW, build_generative_model

TARGET_NAMES = {"gpt2": "cpu", "mistral": "cpu", "gemma2": "portable", "t5": "portable", "whisper": "cpu"}
PROMPTS = [[5, 9, 13], [7, 3, 22, 41, 8, 30, 11, 19], [17]]
STEP_COUNT = 64


@pytest.fixture(scope="module")
def export_model(tmp_path_factory):
    """Exports each architecture once, on the command line. Returns the model and a session of its directory."""

    @functools.cache
    def export(architecture):
        directory, model = tmp_path_factory.mktemp(architecture), build_generative_model(architecture)
        model.save_pretrained(directory / "source")
        arguments = ["export", f"hf:{directory / 'source'}", "-o", str(directory / "exported"), "--json"]
        run = CliRunner().invoke(main, [*arguments, "--target", TARGET_NAMES[architecture]])
        assert run.exit_code == 0, run.output
        session = GenerativeSession(json.loads(run.stdout)["path"], threads=1)
        return model, session

    return export


def make_inputs(architecture):
    if architecture == "whisper":
        return {"input_features": torch.randn(len(PROMPTS), MEL_BIN_COUNT, FRAME_COUNT).numpy()}
    return dict(zip(("input_ids", "attention_mask"), pad_left(PROMPTS), strict=True))


def count_operators(graph):
    return Counter(node.op_type for node in graph.all_nodes())


@pytest.mark.parametrize("architecture", TARGET_NAMES)
def test_greedy_tokens_equal_pytorch_in_a_left_padded_batch(export_model, architecture):
    model, session = export_model(architecture)
    inputs = make_inputs(architecture)
    tensors = {name: torch.tensor(x) for name, x in inputs.items()}
    expected = transformers.GenerationMixin.generate(model, **tensors, max_new_tokens=STEP_COUNT, eos_token_id=None)
    arguments = {"encoder_inputs": inputs} if session.encoder else inputs
    actual = session.generate(**arguments, max_new_tokens=STEP_COUNT, stops_at_eos=False)
    assert actual == expected[:, -STEP_COUNT:].tolist()
    assert len({tuple(row) for row in actual}) > 1


def test_batch_appends_several_tokens_past_the_sliding_window(export_model):
    model, session = export_model("mistral")
    input_ids = torch.randint(3, 50, (2, 3 * WINDOW))
    session.reset()
    actual = np.concatenate([session.step(chunk.numpy()) for chunk in input_ids.chunk(3, 1)], 1)
    np.testing.assert_allclose(actual, model(input_ids).logits.detach(), atol=1e-4)


@pytest.mark.parametrize("architecture", TARGET_NAMES)
def test_each_parameter_is_stored_once_in_its_own_layout(export_model, architecture):
    model, session = export_model(architecture)
    parameters, stored = dict(model.named_parameters()), {}
    for path in session.directory.graph_paths:
        graph = ir.load(path).graph
        assert not any(subgraph.initializers for subgraph in graph.subgraphs())
        for name, value in graph.initializers.items():
            tensor = value.const_value
            if name not in parameters:
                assert tensor.dtype != ir.DataType.FLOAT or tensor.size <= 8
                continue
            np.testing.assert_array_equal(tensor.numpy(), parameters[name].detach())
            location = (tensor.location, tensor.offset) if isinstance(tensor, ir.ExternalTensor) else path
            assert stored.setdefault(name, location) == location
            for node in value.consumers() if len(tensor.shape) > 1 else ():
                users = node.outputs[0].consumers() if node.op_type == "Transpose" else [node]
                assert {(x.op_type, len(x.inputs)) for x in users} <= {("Gather", 2), ("MatMul", 2), ("Conv", 2)}
    assert stored.keys() == parameters.keys()


def test_cpu_target_fuses_attention_rotary_embedding_and_normalization(export_model):
    path = export_model("mistral")[1].directory.decoder_path
    operators = load_optimized_graph(path).operators
    assert [operators[x] for x in ("MultiHeadAttention", "RotaryEmbedding", "SimplifiedLayerNormalization")] == [
        2,
        4,
        5,
    ]


@pytest.mark.parametrize("architecture", ["gemma2", "t5"])
def test_portable_target_uses_only_standard_operators(export_model, architecture):
    for path in export_model(architecture)[1].directory.graph_paths:
        assert list(ir.load(path).opset_imports) == [""]


def test_cached_branch_skips_only_the_cross_attention_projections(export_model):
    graph = ir.load(export_model("whisper")[1].directory.decoder_path).graph
    (branching,) = [node for node in graph if node.op_type == "If"]
    cached, first = (count_operators(branching.attributes[name].as_graph()) for name in ("then_branch", "else_branch"))
    assert (cached["MatMul"], first["MatMul"]) == (0, 2)


def test_first_step_ignores_a_dummy_cache(export_model):
    _, session = export_model("whisper")
    features, input_ids = make_inputs("whisper"), np.array([[1, 5]] * len(PROMPTS))
    expected = session.compute_logits(input_ids, encoder_inputs=features)
    inputs = {
        "input_ids": input_ids,
        "encoder_hidden_states": session.encoder(list(features.values()))[0],
        "use_cache_branch": np.array([False]),
    }
    dummy = np.ones((len(PROMPTS), 4, 1, 8), np.float32)
    np.testing.assert_array_equal(
        session.decoder([inputs.get(x.name, dummy) for x in session.decoder.inputs])[0], expected
    )


def test_verification_detects_another_sliding_window(export_model):
    model = build_generative_model("mistral")
    model.config.sliding_window = WINDOW + 1
    with pytest.raises(CheckFailed, match="logits of the prefill differ"):
        check_generation(export_model("mistral")[1], model)


def test_export_graphs_does_not_change_the_model():
    model, input_ids = build_generative_model("gpt2"), torch.tensor([PROMPTS[1]])
    expected = model(input_ids).logits
    assert list(export_graphs(model, TARGETS["cpu"])) == ["onnx/model.onnx"]
    assert torch.equal(model(input_ids).logits, expected)


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("mamba", {}, "MambaForCausalLM has no plain key-value cache"),
        ("gpt2", {"outputs": "logits"}, "outputs does not apply"),
        ("gpt2", {"inputs": onnxpress.InputOptions(shape=(4,))}, "shape does not apply"),
        ("gpt2", {"target": "gpu"}, "target must be one of cpu, portable"),
    ],
)
def test_unsupported_request_writes_nothing(tmp_path, architecture, options, message):
    build_generative_model(architecture).save_pretrained(tmp_path / "source")
    with pytest.raises(ValueError, match=message):
        onnxpress.export(f"hf:{tmp_path / 'source'}", tmp_path / "exported", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
