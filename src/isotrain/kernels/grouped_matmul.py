"""Multiplies each of several runs of rows by a matrix of its own, as the experts of a mixture do."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.kernels import trust


def row_ranges(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """For each matrix that has any rows, its number and those rows. On a GPU, this waits for it."""
    for number, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        if start < stop:
            yield number, slice(start, stop)


def has_grouped_kernel(rows: Tensor, sizes: Sequence[int]) -> bool:
    """torch's kernel takes bf16, in rows of whole 16 bytes."""
    suits = rows.is_cuda and rows.dtype == torch.bfloat16 and all(size % 8 == 0 for size in sizes)
    return suits and rows.shape[0] > 0 and _kernel_works()


@torch.compiler.assume_constant_result
def _kernel_works() -> bool:
    return trust.has_ampere_features() and trust.passes("experts", _check_kernel)


def _check_kernel() -> None:
    """With its gradients, and a matrix that gets no rows."""
    ends, grad = torch.tensor([5, 5, 134, 135], dtype=torch.int32).cuda(), trust.sample_values(135, 40, seed=2)
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        rows = trust.sample_values(135, 24).to(dtype).requires_grad_()
        matrices = trust.sample_values(4, 40, 24, seed=1).to(dtype).requires_grad_()
        output = (
            F.grouped_mm(rows, matrices.mT, offs=ends)
            if dtype == torch.bfloat16
            else _one_by_one(rows, matrices.mT, ends)
        )
        results.append([output.detach(), *torch.autograd.grad(output, [rows, matrices], grad.to(dtype))])
    for actual, expected in zip(*results, strict=True):
        trust.require_close(actual, expected, 2e-2)


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """From [rows, in] and [matrices, in, out] to [rows, out]. `ends` is int32: where each matrix's rows end."""
    if has_grouped_kernel(rows, matrices.shape[1:]):
        return F.grouped_mm(rows, matrices, offs=ends)
    return _one_by_one(rows, matrices, ends)


@torch.library.custom_op("isotrain::grouped_mm", mutates_args=())
def _one_by_one(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """As an operator, so that compilation and the memory forecast need not know the lengths."""
    if rows.is_cuda and torch.cuda.is_current_stream_capturing():  # a CUDA graph can't read them either
        owners = torch.bucketize(torch.arange(len(rows), dtype=ends.dtype, device=ends.device), ends, right=True)
        return torch.bmm(rows[:, None], matrices[owners])[:, 0]
    output = rows.new_empty(len(rows), matrices.shape[2])
    for number, own in row_ranges(ends):
        torch.mm(rows[own], matrices[number], out=output[own])
    return output


@_one_by_one.register_fake
def _(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@torch.library.custom_op("isotrain::grouped_gradient_mm", mutates_args=())
def _matrices_gradient(rows: Tensor, matrices: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    gradient = torch.zeros_like(matrices)
    for number, own in row_ranges(ends):
        torch.mm(rows[own].T, grad[own], out=gradient[number])
    return gradient


@_matrices_gradient.register_fake
def _(rows: Tensor, matrices: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    return torch.empty_like(matrices)


def _keep_factors(ctx: Any, inputs: Any, output: Tensor) -> None:
    rows, matrices, ends = inputs
    ctx.save_for_backward(rows if matrices.requires_grad else None, matrices, ends)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, matrices, ends = ctx.saved_tensors
    rows_grad = _one_by_one(grad, matrices.mT, ends) if ctx.needs_input_grad[0] else None
    return rows_grad, None if rows is None else _matrices_gradient(rows, matrices, grad, ends), None


_one_by_one.register_autograd(_gradients, setup_context=_keep_factors)
