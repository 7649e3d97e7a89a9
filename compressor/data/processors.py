"""Records a transformers image processor or feature extractor, and builds it again from that record."""

import copy
import json
from typing import Any, cast

from onnxpress.compressor.optional_dependencies import import_extra
from onnxpress.runtime.metadata import Processor


def describe_processor(processor: Any, channels: int = 3) -> Processor:
    return Processor(type(processor).__name__, json.loads(processor.to_json_string()), channels)


def create_processor(record: Processor) -> Any:
    """`record` may come from another person's file."""
    transformers = import_extra("transformers")
    processor_class: Any = getattr(transformers, record.type, None)
    bases = (transformers.BaseImageProcessor, transformers.SequenceFeatureExtractor)
    if not (isinstance(processor_class, type) and issubclass(processor_class, bases)):
        raise ValueError(f"transformers has no image processor or feature extractor named {record.type}")
    return cast(Any, processor_class).from_dict(copy.deepcopy(dict(record.config)))
