"""The prompts from which a causal model samples calibration text of several kinds."""

import itertools

from onnxpress.compressor.data.generative.preprocessor import Preprocessor

_CODE = (
    'import os\nimport sys\nfrom pathlib import Path\n\n\ndef main(arguments):\n    """',
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int",
    "class Scheduler:\n    def __init__(self,",
    "const express = require('express');\n\nasync function",
    "import java.util.*;\n\npublic class Inventory {\n    private",
    "import numpy as np\n\n\ndef solve(matrix,",
    '<!DOCTYPE html>\n<html lang="en">\n<head>\n',
    "CREATE TABLE orders (\n    id INTEGER PRIMARY KEY,\n",
    "#!/bin/bash\nset -e\n\nfor file in",
    '{\n  "name": "',
)
_REQUESTS = (
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "I have three days in Lisbon and a small budget. What should I do?",
    "A train covers 342 km in 4.5 hours. How far does it go in 7 hours? Show each step.",
    "Draft an email that asks my landlord to repair the heating.",
    "How do vaccines train the immune system?",
    "Tell me a story about a lighthouse keeper who finds a map.",
    "My program fails with a segmentation fault. How do I debug it?",
    "Compare renting and buying a home, as a list of pros and cons.",
)
_PROSE = (
    '"You came back," she said, and',
    "Theorem 2. Let $f$ be a continuous function on",
    "City officials announced on Tuesday that",
    "Ingredients:\n- 2 cups",
    "I bought this last month and honestly",
    "Abstract. We measured the effect of",
    "La ville est connue pour",
    "# Installation\n\nTo get started,",
    "Revenue for the third quarter rose",
    "Die Geschichte der Stadt beginnt",
)


def list_prompts(preprocessor: Preprocessor, count: int) -> list[tuple[list[int], bool]]:
    """`count` prompts that alternate between kinds, each as its token ids and whether it is a chat."""
    prefix_ids = preprocessor.get_prefix_ids()
    kinds = [[(prefix_ids + preprocessor.encode_text(text), False) for text in texts] for texts in (_CODE, _PROSE)]
    if preprocessor.tokenizer.chat_template:
        chats = ([{"role": "user", "content": request}] for request in _REQUESTS)
        kinds.insert(1, [(preprocessor.encode_chat(chat, add_generation_prompt=True), True) for chat in chats])
    interleaved = itertools.chain.from_iterable(zip(*map(itertools.cycle, kinds), strict=True))
    return list(itertools.islice(interleaved, count))
