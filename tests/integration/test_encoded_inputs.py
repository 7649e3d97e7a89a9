import base64
import json

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import onnxpress
from tests.fixtures.applications import COLOURS, compress_colour_classifier, encode_image
from tests.fixtures.servers import send_request, start_server
from tests.fixtures.texts import make_sentences, save_bert


@pytest.fixture(scope="module")
def server(embedded_classifier, tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoded")
    plain = compress_colour_classifier(directory, "plain.onnx")
    bert = save_bert(directory / "bert", num_hidden_layers=1, id2label={0: "no", 1: "maybe", 2: "yes"})
    text = onnxpress.compress(f"hf:{directory / 'bert'}", directory / "text.onnx", save_tokenizer=True)
    (directory / "bert").rename(directory / "moved")
    with start_server(embedded_classifier.path, plain.path, text.path, "--max-tensor", 100_000) as process:
        process.bert = bert
        yield process


def classify(server, model, name, items, output="output", count=1):
    array = np.array(items, object)
    with triton.InferenceServerClient(server.address) as client:
        tensor = triton.InferInput(name, array.shape, "BYTES").set_data_from_numpy(array)
        response = client.infer(model, [tensor], outputs=[triton.InferRequestedOutput(output, class_count=count)])
    return [[item.decode().split(":") for item in row] for row in response.as_numpy(output)]


def test_embedded_file_is_measured_and_evaluated_on_images(embedded_classifier):
    result = embedded_classifier
    assert result.bytes == result.path.stat().st_size <= 20_000
    assert result.accuracy.outputs["output"]["top1"].value == 100
    assert onnxpress.evaluate(result.path, result.path.parent / "images").outputs["output"]["top1"].value == 100


@pytest.mark.parametrize("model", ["embedded", "plain"])
def test_images_of_any_size_get_their_labels(server, model):
    images = [encode_image("blue"), encode_image("red", (33, 90), "PNG"), encode_image("green", (200, 150))]
    rows = classify(server, model, "image", images, count=2)
    assert [row[0][1:] for row in rows] == [["2", "blue"], ["0", "red"], ["1", "green"]]
    assert all(float(first[0]) > float(second[0]) for first, second in rows)
    parameters = json.loads(send_request(server, f"/v2/models/{model}")[1])["parameters"]
    assert (parameters["labels"], parameters["encoded_input"]) == ([*COLOURS], "image")
    assert parameters["embedded_preprocessing" if model == "embedded" else "preprocessing"]["shape"] == [3, 16, 16]


def test_json_holds_an_image_in_base64(server):
    entry = {
        "name": "input",
        "datatype": "BYTES",
        "shape": [1],
        "data": [base64.b64encode(encode_image("red")).decode()],
    }
    status, text = send_request(server, "/v2/models/plain/infer", json.dumps({"inputs": [entry]}))
    assert (status, np.argmax(json.loads(text)["outputs"][0]["data"])) == (200, 0)
    status, text = send_request(server, "/v2/models/plain/infer", json.dumps({"inputs": [entry | {"data": ["é"]}]}))
    assert (status, "base64" in text) == (400, True)


@pytest.mark.parametrize(
    ("images", "status", "message"),
    [
        ([encode_image("red")[:-300]], "400", "cannot read the image at index 0"),
        ([encode_image("red"), b"text"], "400", "cannot read the image at index 1"),
        ([encode_image("red", (400, 300))], "413", "100,000 pixels"),
        ([encode_image("red", (300, 300))] * 5, "413", "4 times that"),
        ([encode_image("red", (2, 4000))], "413", "aspect ratio"),
    ],
    ids=["truncated", "no image", "large", "many", "thin"],
)
def test_bad_image_is_refused_and_the_next_request_works(server, images, status, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        classify(server, "embedded", "image", images)
    assert caught.value.status() == status
    assert classify(server, "embedded", "image", [encode_image("green")])[0][0][2] == "green"


def test_sentences_get_the_models_scores_from_the_saved_tokenizer(server):
    (model, tokenizer), sentences = server.bert, [*make_sentences(4), "w1 " * 100]
    with torch.no_grad():
        scores, indices = model(
            **tokenizer(sentences, padding=True, truncation=True, max_length=32, return_tensors="pt")
        ).logits.max(1)
    rows = classify(server, "text", "text", sentences, "logits")
    assert [row[0][2] for row in rows] == [model.config.id2label[index] for index in indices.tolist()]
    np.testing.assert_allclose([float(row[0][0]) for row in rows], scores, atol=0.03)
    with pytest.raises(InferenceServerException, match="not UTF-8"):
        classify(server, "text", "text", [b"\xff"], "logits")
