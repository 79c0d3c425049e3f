"""Before torch 2.13, FSDP fails on a parameter of integers, such as NF4 codes, or casts it to the gathered type.

Bytes can't pass for floats instead: a GPU's copies may change those that look like NaN. So this mends the two
places, through private names. It goes when the lower bound of torch reaches 2.13.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


class _TorchNN:
    """`torch.nn`, but a parameter of integers needs no gradient by default."""

    def __getattr__(self, name: str) -> Any:
        return getattr(nn, name)

    @staticmethod
    def Parameter(data: Tensor, requires_grad: bool = True) -> nn.Parameter:
        return nn.Parameter(data, requires_grad and data.is_floating_point())


@cache
def allow_integer_parameters() -> None:
    if torch.__version__ >= "2.13":  # it compares as a version
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    stock = _fsdp_param.FSDPParam.init_dtype_attrs

    def init_dtype_attrs(self: Any, mp_policy: Any) -> None:
        stock(self, mp_policy)
        if not self.orig_dtype.is_floating_point:
            self.param_dtype = None

    vars(_fsdp_param)["nn"] = _TorchNN()
    _fsdp_param.FSDPParam.init_dtype_attrs = init_dtype_attrs  # type: ignore[method-assign]
