import pytest

from onnxpress.runtime.data.preprocessing import Preprocessing
from onnxpress.runtime.metadata import LayerRecord, Metadata

FORMAT_1 = (
    '{"format":1,"version":"0.1.0","settings":{"size":9},"preprocessing":{"shape":[1,8,8],"mean":[0.5],"std":[0.25],'
    '"crop_share":1.0,"crop_mode":"center","interpolation":"bilinear"},"classes":["a","b"],'
    '"outputs":{"output":"scores"},"layers":[["fc.weight","grid",128,40,"int8",""]]}'
)
RECORD = Metadata(
    "0.1.0",
    {"size": 9},
    Preprocessing((1, 8, 8), (0.5,), (0.25,)),
    ("a", "b"),
    {"output": "scores"},
    (LayerRecord("fc.weight", "grid", 128, 40, "int8"),),
)


def test_format_1_opens():
    assert Metadata.from_properties({"onnxpress": FORMAT_1}) == RECORD


@pytest.mark.parametrize("record", [RECORD, Metadata("0.1.0")])
def test_metadata_round_trips(record):
    assert Metadata.from_properties(record.to_properties()) == record


@pytest.mark.parametrize(
    ("text", "message"), [('{"format":99}', "newer"), ('{"format":1}', "damaged"), ("[", "damaged")]
)
def test_unreadable_metadata_is_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        Metadata.from_properties({"onnxpress": text})
