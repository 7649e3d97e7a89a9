import onnx
import pytest

from onnxpress.generative.output import check_output_directory, stage_directory


def encode_graph(producer):
    return onnx.ModelProto(ir_version=10, producer_name=producer).SerializeToString()


def write_directory(files, path):
    with stage_directory(files, path):
        pass


def read_files(directory):
    return {x.relative_to(directory).as_posix(): x.read_bytes() for x in directory.rglob("*") if x.is_file()}


FILES = {"config.json": b"{}", "onnx/model.onnx": encode_graph("onnxpress")}


def test_directory_appears_only_after_the_block(tmp_path):
    with stage_directory(FILES, tmp_path / "model") as staged:
        assert read_files(staged) == FILES
        assert not (tmp_path / "model").exists()
    assert read_files(tmp_path) == {f"model/{name}": content for name, content in FILES.items()}


@pytest.mark.parametrize("name", ["new", "existing"])
def test_failed_block_changes_nothing(tmp_path, name):
    write_directory(FILES, tmp_path / "existing")
    paths, files = set(tmp_path.rglob("*")), read_files(tmp_path)
    with pytest.raises(RuntimeError), stage_directory({"config.json": b"[]"}, tmp_path / name):
        raise RuntimeError
    assert (set(tmp_path.rglob("*")), read_files(tmp_path)) == (paths, files)


def test_earlier_model_is_replaced_and_unrelated_files_stay(tmp_path):
    earlier = {"onnx/encoder_model.onnx": encode_graph("onnxpress"), "onnx/weights-0.data": b"0", "tokenizer.json": b""}
    unrelated = {"README.md": b"notes", "onnx/model_q4.onnx": encode_graph("other")}
    write_directory(earlier | unrelated | {"config.json": b"[]"}, tmp_path / "model")
    check_output_directory(tmp_path / "model", "hf:name")
    write_directory(FILES, tmp_path / "model")
    assert read_files(tmp_path / "model") == FILES | unrelated


@pytest.mark.parametrize("files", [{"config.json": b"{}"}, {"onnx/model.onnx": encode_graph("other")}])
def test_files_of_another_tool_are_not_replaced(tmp_path, files):
    write_directory(files, tmp_path / "model")
    with pytest.raises(FileExistsError, match="was not written by onnxpress"):
        check_output_directory(tmp_path / "model", "hf:name")


@pytest.mark.parametrize(
    ("name", "message"), [("file", "is a file"), ("missing/model", "does not exist"), (".", "is also an input")]
)
def test_unusable_output_path_is_rejected(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises((OSError, ValueError), match=message):
        check_output_directory(tmp_path / name, f"hf:{tmp_path}")
