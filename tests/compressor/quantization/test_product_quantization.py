import pytest
import torch

from onnxpress.compressor.calibration.weight_layout import WeightLayout
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.quantization.kmeans import run_kmeans
from onnxpress.compressor.quantization.product_quantization import (
    CodebookConfig,
    make_codebook_encoding,
    train_codebook,
)


def make_problem(rows=64, columns=48):
    layer = Layer("weight", "linear", (rows, columns), 1, None, ())
    mix = torch.randn(columns, columns) * torch.logspace(0, -1.5, columns)
    strengths = torch.tensor([4.0, 1, 0.2, 0.2]).repeat(columns // 4)
    hessian = (mix @ mix.T + 1e-2 * torch.eye(columns)) * strengths * strengths[:, None]
    return layer, 30 * torch.randn(1, rows, columns), hessian[None]


def encode_layer(layer, values, hessian, config, mask=None, qmax=63):
    layout = WeightLayout.from_layer(layer, values, hessian, mask, config.block_size)
    centroids, indices, unit = train_codebook(
        layout.gather_weights(values), layout, config, qmax, torch.Generator().manual_seed(0)
    )
    return make_codebook_encoding(centroids, indices, layer.shape if mask is None else (int(mask.sum()),)), unit


def test_objectives_rank_compensation_above_outputs_above_weights():
    layer, values, hessian = make_problem()
    errors = []
    for objective in ("weights", "outputs", "feedback"):
        config = CodebookConfig(4, 64, objective, True)
        codebook, unit = encode_layer(layer, values, hessian + config.damping * hessian * torch.eye(48), config)
        error = values - unit * codebook.decode()
        errors.append(float((error @ hessian * error).sum()))
    assert errors[2] < 0.8 * errors[1] < 0.4 * errors[0]


@pytest.mark.parametrize(("shape", "block", "codewords"), [((4, 4), 4, 16), ((4, 4), 5, 16), ((3, 8), 9, 256)])
@pytest.mark.parametrize("objective", ["weights", "feedback"])
def test_codebook_handles_excess_codewords_and_partial_blocks(shape, block, codewords, objective):
    layer, values, hessian = make_problem(*shape)
    codebook, unit = encode_layer(layer, values, hessian, CodebookConfig(block, codewords, objective, True), qmax=127)
    assert (codebook.centroids.shape[1], codebook.centroids.dtype) == (block, torch.float16)
    assert len(codebook.centroids) <= len(codebook.indices)
    torch.testing.assert_close(unit * codebook.decode().float(), values[0], atol=0.5, rtol=0)


def test_codebook_covers_only_nonzero_weights():
    layer, values, hessian = make_problem()
    mask = torch.rand(layer.shape) < 0.2
    codebook, unit = encode_layer(layer, values * mask, hessian, CodebookConfig(2, 256, "feedback", True), mask)
    assert codebook.centroids.dtype == torch.int8
    assert (unit * codebook.decode() - values[0][mask]).norm() < 0.2 * values[0][mask].norm()


def test_kmeans_reseeds_or_drops_empty_clusters():
    blocks = torch.tensor([[0.0, 0], [10, 0], [0, 10]]).repeat(50, 1)
    centroids, _ = run_kmeans(
        blocks, torch.eye(2).expand(150, 2, 2), torch.ones(150), torch.zeros(256, 2), 10, 0.0, 0.0
    )
    assert {tuple(row) for row in centroids.round().tolist()} == {(0, 0), (10, 0), (0, 10)}
    assert len(centroids) < 10


def test_masked_solve_reaches_the_least_squares_solution():
    layer, values, hessian = make_problem(rows=40)
    mask = torch.rand(layer.shape) < 0.4
    right_side = (values * mask) @ hessian
    solved = WeightLayout.from_layer(layer, values, hessian, mask, None).solve(hessian, right_side)
    assert not solved[0][~mask].any()
    assert (solved - values * mask).norm() < 0.02 * (values * mask).norm()
