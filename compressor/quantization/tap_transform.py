"""Transform coding of a convolution: its kernels are quantized in the eigenbasis of their taps.

The coefficients take a Gaussian prior, as in CERWU, so that those that the outputs hardly feel cost no bits. With D the
output error per weight and v a column's variance, the Hessian H becomes ``H + diag(D / v)``, and the coefficients
become their posterior mean.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from onnxpress.compressor.calibration.factorization import HessianFactorization
from onnxpress.compressor.calibration.regression import LayerReconstruction

TRANSFORM_QMAX = 63  # Of the codes and the basis. Without VNNI, products with larger values would saturate.
_PSEUDO_ROW_COUNT = 8  # A column's variance is shrunk toward that of its tap, as if by this many more rows.


@dataclass(frozen=True)
class TapTransform:
    """A layer in a basis whose vectors have the lengths at which rounding any coefficient costs the same.

    Attributes:
        basis: int8, (taps, taps). A kernel is ``coefficients @ basis / unit``, in units of its row's scale.
        coefficients: (groups, rows, columns), as the layer's matrix is.
        factorization: Of the coefficients' Hessian.
    """

    basis: Tensor
    unit: float
    coefficients: Tensor
    factorization: HessianFactorization

    @classmethod
    def fit(
        cls, reconstruction: LayerReconstruction, scales: Tensor, tap_count: int, prior_strength: float
    ) -> TapTransform:
        """For a dense layer with a Hessian, and its (groups, rows) `scales`. `prior_strength` multiplies D."""
        hessian, noise = reconstruction.hessian, _compute_unit_noise(reconstruction)
        assert hessian is not None
        kernels = (reconstruction.matrix / scales[:, :, None]).unflatten(2, (tap_count, -1))
        taps = kernels.movedim(2, 0).flatten(1)
        rotation = torch.linalg.eigh((taps @ taps.T).double()).eigenvectors.T.float()

        def change_basis(basis: Tensor) -> tuple[Tensor, Tensor, HessianFactorization]:
            coefficients = basis.inverse().T @ kernels
            squares = coefficients.square().mean(1, keepdim=True)
            shrinkage = _PSEUDO_ROW_COUNT / (_PSEUDO_ROW_COUNT + coefficients.shape[1])
            variances = squares.lerp(squares.mean(3, keepdim=True), shrinkage).flatten(2)
            penalties = prior_strength * noise / variances.clamp(min=1e-4)
            transformed = _transform_rows(basis, _transform_rows(basis, hessian).mT)
            transformed.diagonal(dim1=1, dim2=2).add_(penalties[:, 0])
            return (
                coefficients.flatten(2),
                penalties,
                HessianFactorization.from_hessian(transformed),
            )

        *_, factorization = change_basis(rotation)
        pivots = factorization.diagonal[:, factorization.permutation.argsort()] / (12 * noise[:, 0])
        scaled = rotation / pivots.unflatten(1, (tap_count, -1)).mean((0, 2)).sqrt()[:, None]
        unit = TRANSFORM_QMAX / float(scaled.abs().max())
        basis = (scaled * unit).round()
        coefficients, penalties, factorization = change_basis(basis / unit)
        return cls(basis.char(), unit, coefficients - factorization.solve(coefficients * penalties), factorization)


def _compute_unit_noise(reconstruction: LayerReconstruction) -> Tensor:
    """(groups, 1, 1): D, the output variance that rounding one weight with a scale of 1 causes."""
    assert reconstruction.layout.factorization
    return reconstruction.layout.factorization.diagonal.mean(1).view(-1, 1, 1) / 12


def _transform_rows(basis: Tensor, hessian: Tensor) -> Tensor:
    return (basis @ hessian.reshape(len(hessian), len(basis), -1)).view(hessian.shape)


def limit_scales(reconstruction: LayerReconstruction, scales: Tensor, qmax: int) -> tuple[Tensor, float]:
    """The scales to use under a transform, and the factor by which its rounding raises the loss at equal bits.

    The decoded kernels are rounded again, to integers within `qmax`, with no error compensation. That is finer if the
    few rows with the largest values get larger scales.
    """
    assert reconstruction.hessian is not None
    powers = reconstruction.hessian.diagonal(dim1=1, dim2=2).mean(1) / 12
    noise_ratio = (powers / _compute_unit_noise(reconstruction).flatten()).mean()
    peaks = reconstruction.matrix.abs().amax(2) / scales + 1
    limits = peaks.max() * torch.linspace(0, -4, 17, device=peaks.device).exp2()
    factors = (peaks / limits[:, None, None]).clamp(min=1)
    losses = factors.square().mean((1, 2)) * (1 + noise_ratio * (limits / qmax).square())
    loss, best = (losses / factors.log().mean((1, 2)).mul(2).exp()).min(0)
    return scales * factors[best], float(loss)
