"""A reranker, compressed to a goal in NDCG through `metric`.

Each query is a sentence of WikiText-2. A candidate has relevance 2 if it is from the query's paragraph, 1 if it is from
its article, and 0 otherwise. WIKITEXT holds valid.txt to calibrate on and test.txt to measure on.

python benchmarks/reranker.py WIKITEXT -o OUT.onnx
"""

import itertools
import re
from pathlib import Path

import click
import numpy as np
import transformers
from harness import format_interval, print_table, report_targets

import onnxpress

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY_COUNT, MAX_TOKEN_COUNT, MAX_DROP = 120, 48, 0.01
CANDIDATE_COUNTS = {2: 3, 1: 7, 0: 10}  # By relevance.


def compute_ndcg(scores: np.ndarray, labels: np.ndarray) -> float:
    """The mean NDCG@10. Each row of `labels` is a query's ID and the candidate's relevance."""
    values = []
    for query in np.unique(labels[labels[:, 1] > 0, 0]):
        rows = labels[:, 0] == query
        gains = labels[rows, 1][np.argsort(-scores[rows, 0])]
        discounts = 1 / np.log2(np.arange(2, len(gains) + 2))[:10]
        values.append(gains[:10] @ discounts / (np.sort(gains)[::-1][:10] @ discounts))
    return float(np.mean(values))


def read_sentences(path: Path) -> list[tuple[int, int, str]]:
    """The article index, paragraph index and text of each sentence."""
    articles = re.split(r"\n = [^=]+ = \n", path.read_text())
    return [
        (article_index, paragraph_index, " ".join(sentence.split()[:18]))
        for article_index, article in enumerate(articles)
        for paragraph_index, paragraph in enumerate(article.split("\n"))
        for sentence in paragraph.replace("<unk>", "").split(" . ")
        if len(sentence.split()) > 8
    ]


def make_ranking_data(path: Path) -> dict[str, np.ndarray]:
    generator, rows = np.random.default_rng(0), []
    articles, paragraphs, texts = map(np.array, zip(*read_sentences(path), strict=True))
    for query in generator.permutation(len(texts)):
        relevance = (articles == articles[query]) * (1 + (paragraphs == paragraphs[query]))
        relevance[query] = -1
        pools = {level: np.flatnonzero(relevance == level) for level in CANDIDATE_COUNTS}
        if all(len(pools[level]) >= count for level, count in CANDIDATE_COUNTS.items()):
            chosen = (generator.choice(pools[level], count, replace=False) for level, count in CANDIDATE_COUNTS.items())
            rows += [(query, candidate, relevance[candidate]) for candidate in itertools.chain(*chosen)]
        if len(rows) == QUERY_COUNT * sum(CANDIDATE_COUNTS.values()):
            break
    table = np.array(rows)
    pairs = texts[table[:, 0]].tolist(), texts[table[:, 1]].tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    encoded = tokenizer(*pairs, padding=True, truncation=True, max_length=MAX_TOKEN_COUNT, return_tensors="np")
    return {**encoded, "labels": table[:, [0, 2]]}


@click.command(help=__doc__)
@click.argument("wikitext", type=Path)
@click.option("-o", "output", type=Path, required=True, help="The file to write.")
def main(wikitext: Path, output: Path) -> None:
    data, eval_data = (make_ranking_data(wikitext / name) for name in ("valid.txt", "test.txt"))
    result = onnxpress.compress(
        f"hf:{MODEL}", output, data=data, eval_data=eval_data, metric=compute_ndcg, max_drop=MAX_DROP
    )
    metric = result.accuracy.metric
    rows = [
        [
            "float32",
            f"{result.original_bytes / 1e6:.1f}",
            f"{result.original_latency_ms:.1f}",
            f"{metric['reference'].value:.3f}",
            "",
            "",
        ],
        [
            f"`max_drop={MAX_DROP}`",
            f"{result.bytes / 1e6:.1f}",
            f"{result.latency_ms:.1f}",
            f"{metric['value'].value:.3f}",
            format_interval(metric["drop"], 4),
            f"{result.seconds:.0f}",
        ],
    ]
    print_table(["File", "MB", "Latency, ms", "NDCG@10", "Lost", "Made in, s"], rows)
    report_targets(
        {
            f"at most {MAX_DROP} lost": metric["drop"].value <= MAX_DROP,
            "4x smaller": 4 * result.bytes < result.original_bytes,
        }
    )


if __name__ == "__main__":
    main()
