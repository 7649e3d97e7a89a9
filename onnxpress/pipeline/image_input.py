"""`--embed-preprocessing`: the finished file takes uint8 images, and is measured on them."""

import json
from dataclasses import replace

import numpy as np

from onnxpress.compressor.data.splits import split_data
from onnxpress.exporters import verification
from onnxpress.exporters.embedded_preprocessing import check_embeddable, embed_preprocessing
from onnxpress.exporters.serialization import SerializedModel
from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.pipeline.compression import CompressionPipeline
from onnxpress.pipeline.initialization import ModelArguments
from onnxpress.pipeline.result import Result
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metrics.evaluation import measure_accuracy, run_batch

_METADATA_RESERVE_BYTES = 64


class ImageInput:
    """Embeds the recipe of the pipeline's model. Creating it rejects a model or data that this does not suit."""

    def __init__(self, pipeline: CompressionPipeline, arguments: ModelArguments) -> None:
        self._context = context = pipeline.context
        self._recipe = check_embeddable(context.prepared.preprocessing, len(context.prepared.specs))
        original = pipeline.evaluator.original.serialized
        embedded = self.embed(original)
        # The search gets a smaller size, at which its files may lack the labels that the original has.
        label_bytes = len(json.dumps(context.make_metadata(context.config).labels))
        self.extra_bytes = len(embedded) - len(original) + label_bytes + _METADATA_RESERVE_BYTES
        self._reference = self._load(embedded, "float32-images.onnx")
        self._dataset = self._open_images(arguments)

    def embed(self, serialized: SerializedModel) -> SerializedModel:
        metadata = self._context.make_metadata(self._context.config)
        labels = self._context.prepared.labels
        return embed_preprocessing(
            serialized, self._recipe, settings=metadata.settings, labels=labels, classes=metadata.classes
        )

    def update_result(self, result: Result, serialized: SerializedModel) -> Result:
        """`result`, with the size and the accuracy of the embedded file `serialized`."""
        session, context = self._load(serialized, "compressed-images.onnx"), self._context
        verification.check_format(session.path, context.source.path if context.source else None)
        run_batch(session, [np.zeros((1, *self._recipe.shape[1:], self._recipe.shape[0]), np.uint8)])
        result = replace(result, bytes=len(serialized), notes=(*result.notes, "the latency excludes the preprocessing"))
        if self._dataset is None:
            return result
        context.progress("Measuring accuracy", 0, 0)
        kinds = context.prepared.output_kinds
        accuracy = measure_accuracy(session, self._dataset, kinds, self._reference, metric=context.metric)
        return context.attach_accuracy(result, accuracy)

    def _open_images(self, arguments: ModelArguments) -> Dataset | None:
        if (data := arguments.data if arguments.eval_data is None else arguments.eval_data) is None:
            return None
        options = replace(arguments.inputs, shape=None, mean=None, std=None, dynamic_axes=None)
        dataset = open_data_for_session(self._reference, data, options)
        if arguments.eval_data is not None:
            return dataset
        # The test split depends only on the seed and the sample count, so calibration has not seen these images.
        return split_data(dataset, self._context.prepared.graph, self._context.config.seed, needs_validation=False).test

    def _load(self, serialized: SerializedModel, name: str) -> Session:
        return Session(serialized.write_temporary(self._context.directory / name), spin="never")
