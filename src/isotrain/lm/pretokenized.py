"""Rows that are tokens already, with the columns that transformers and TRL give them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrain.data.rows import Row, shown
from isotrain.errors import UserError
from isotrain.lm.batch import Tokens

#: Each says which tokens are learnt.
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", *_MASKS)
_NOT_LEARNT = -100


def given_tokens(row: Row, vocabulary: int) -> Tokens:
    """No EOS is added. Padding is left out."""
    ids = _integers(row, "input_ids")
    if ids is None:
        raise row.error("input_ids", f"expected a list of integers, got {shown(row.required('input_ids'))}")
    is_real, targets = _mask(row, "attention_mask", len(ids)), np.ones(len(ids), bool)
    for name in _MASKS:
        targets &= _mask(row, name, len(ids))
    if (labels := _integers(row, "labels", len(ids))) is not None:
        targets &= labels != _NOT_LEARNT
        if len(others := np.flatnonzero(targets & is_real & (labels != ids))):
            at = others[0]
            raise row.error(
                "labels",
                f"at offset {at} it is {labels[at]}, and the token is {ids[at]}. As in transformers, a label is "
                f"its own token, not shifted, or {_NOT_LEARNT}",
            )
    if len(outside := np.flatnonzero(is_real & ((ids < 0) | (ids >= vocabulary)))):
        problem = f"token {ids[outside[0]]} at offset {outside[0]} is outside the model's vocabulary of {vocabulary}"
        raise UserError(str(row.error("input_ids", problem)))  # no stray row: the tokenizer is another one
    ids, targets = ids[is_real].astype(np.int32), targets[is_real]
    targets[:1] = False
    first = int(targets.argmax()) if len(ids) else 0
    return Tokens(ids, targets, first if first > 1 else min(32, len(ids) // 2))


def _integers(row: Row, field: str, length: int | None = None) -> NDArray[Any] | None:
    values = row.values.get(field)
    values = row.structured(field) if isinstance(values, str) else values
    if values is None:
        return None
    try:
        numbers = np.array(values, None if values else np.int64)
    except (ValueError, TypeError, OverflowError):
        numbers = np.array(None)
    if numbers.ndim != 1 or numbers.dtype.kind not in ("iu" if length is None else "iub"):
        raise row.error(field, f"expected a list of integers, got {shown(values)}")
    if length not in (None, len(numbers)):
        raise row.error(field, f"it has {len(numbers)} values for {length} tokens")
    return numbers


def _mask(row: Row, field: str, length: int) -> NDArray[np.bool_]:
    values = _integers(row, field, length)
    if values is not None and ((values < 0) | (values > 1)).any():
        raise row.error(field, f"expected zeros and ones, got {shown(values.tolist())}")
    return np.ones(length, bool) if values is None else values.astype(bool)
