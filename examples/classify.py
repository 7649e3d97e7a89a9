"""Prints an image's class: python classify.py model.onnx photo.jpg"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model_path, image_path = sys.argv[1:]
session = onnxruntime.InferenceSession(model_path)
metadata = json.loads(session.get_modelmeta().custom_metadata_map["onnxpress"])
pixels = np.asarray(ImageOps.exif_transpose(Image.open(image_path)).convert("RGB"))
scores = session.run(None, {session.get_inputs()[0].name: pixels[None]})[0]
labels, index = metadata.get("labels") or metadata["classes"], scores[0].argmax()
print(labels[index] if labels else index)
