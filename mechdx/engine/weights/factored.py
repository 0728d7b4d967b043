"""A low-rank matrix that is kept as its two factors."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Complex, Float
from torch import Tensor

from mechdx.core.errors import MechdxError


class Factored:
    """The product `A @ B`, with any leading axes, which is formed only on request. Factors in 16 bits are widened.

    Multiplying by a matrix or another `Factored` gives a `Factored`, and multiplying by a vector gives a tensor.
    """

    def __init__(self, A: Float[Tensor, "... row inner"], B: Float[Tensor, "... inner column"]) -> None:
        if min(A.ndim, B.ndim) < 2 or A.shape[-1] != B.shape[-2]:
            raise MechdxError(f"Matrices of shapes {tuple(A.shape)} and {tuple(B.shape)} cannot be multiplied.")
        dtype = torch.promote_types(torch.promote_types(A.dtype, B.dtype), torch.float32)
        leading = torch.broadcast_shapes(A.shape[:-2], B.shape[:-2])
        self.A = A.to(dtype).expand(*leading, -1, -1)
        self.B = B.to(self.A).expand(*leading, -1, -1)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.A.shape[:-1], self.B.shape[-1]])

    @property
    def T(self) -> Factored:
        """The transpose of the last two axes."""
        return Factored(self.B.mT, self.A.mT)

    def full(self) -> Float[Tensor, "... row column"]:
        """Return the product as a tensor."""
        return self.A @ self.B

    def svd(self) -> tuple[Float[Tensor, "... row rank"], Float[Tensor, "... rank"], Float[Tensor, "... rank column"]]:
        """Return `U, S, Vh`, as `torch.linalg.svd` does, without the singular values that are zero by construction."""
        left, left_core = torch.linalg.qr(self.A)
        right, right_core = torch.linalg.qr(self.B.mT)
        U, S, Vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
        return left @ U, S, Vh @ right.mT

    def singular_values(self) -> Float[Tensor, "... rank"]:
        """Return the singular values, largest first."""
        values: Tensor = torch.linalg.svdvals(self._core())
        return values

    def eigenvalues(self) -> Complex[Tensor, "... inner"]:
        """Return the eigenvalues of `B @ A`, which are those of the product apart from zeros."""
        if self.shape[-1] != self.shape[-2]:
            raise MechdxError(f"Only a square matrix has eigenvalues; this one has shape {tuple(self.shape)}.")
        values: Tensor = torch.linalg.eigvals(self.B @ self.A)
        return values

    def norm(self) -> Float[Tensor, "..."]:
        """Return the Frobenius norm."""
        norm: Tensor = torch.linalg.matrix_norm(self._core())
        return norm

    def __matmul__(self, other: Tensor | Factored) -> Any:
        if not isinstance(other, Factored):
            right = self.B @ other.to(self.B)
            return Factored(self.A, right) if other.ndim > 1 else (self.A @ right[..., None])[..., 0]
        middle = self.B @ other.A.to(self.B)
        if middle.shape[-2] <= middle.shape[-1]:
            return Factored(self.A, middle @ other.B.to(middle))
        return Factored(self.A @ middle, other.B)

    def __rmatmul__(self, other: Tensor) -> Any:
        return self.T @ other if other.ndim == 1 else Factored(other.to(self.A) @ self.A, self.B)

    def __getitem__(self, index: Any) -> Factored:
        """Index the leading axes, such as the heads."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > self.A.ndim - 2 or any(part is Ellipsis for part in parts):
            raise IndexError("Only the leading axes of a factored matrix can be indexed. Use `.full()` for the rest.")
        return Factored(self.A[index], self.B[index])

    def __repr__(self) -> str:
        return f"Factored(shape={tuple(self.shape)}, rank at most {self.A.shape[-1]})"

    def _core(self) -> Float[Tensor, "... inner inner"]:
        """Return a small matrix that has the product's singular values."""
        core: Tensor = torch.linalg.qr(self.A, mode="r").R @ torch.linalg.qr(self.B.mT, mode="r").R.mT
        return core
