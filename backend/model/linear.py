"""Matrix products, through the fastest kernel that works on this machine."""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

log = logging.getLogger(__name__)

Linear = Callable[[Tensor], Tensor]

# oneDNN chooses a weight layout for an expected batch; this one serves one row and thousands.
_PACKING_ROWS = 16
# It also compiles and keeps over half a megabyte of code for every shape it meets, which comes to
# gigabytes over all batch sizes. So it is shown only up to _ROW_STEP rows, or multiples up to TILE_ROWS.
_ROW_STEP = 16
TILE_ROWS = 256


def make_linear(weight: Tensor, bias: Tensor | None = None, *, shared: bool = False) -> Linear:
    """A `shared` weight has another reader and is used in place: packing it would mean two copies."""
    if weight.device.type != "cpu" or not onednn_works(weight.dtype):
        return functools.partial(functional.linear, weight=weight, bias=bias)
    return functools.partial(_onednn_product, weight if shared else _pack(weight), bias)


@functools.cache
def onednn_works(dtype: torch.dtype) -> bool:
    """Its operators are private to torch and missing from some builds, so try them before use."""
    weight = (torch.arange(32 * 32) % 7).view(32, 32).to(dtype)
    identity = torch.eye(32, dtype=dtype)
    try:
        products = [_onednn_product(form, None, identity) for form in (weight, _pack(weight))]
    except (AttributeError, RuntimeError, TypeError) as error:
        log.info("oneDNN is unusable", extra={"dtype": str(dtype), "reason": str(error)})
        return False
    return all(torch.equal(product, weight.T) for product in products)


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKING_ROWS)
    return packed


def _onednn_product(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    count = rows.shape[0]
    if count > TILE_ROWS:
        return torch.cat([_onednn_product(weight, bias, tile) for tile in torch.split(rows, TILE_ROWS)])
    if count > _ROW_STEP and count % _ROW_STEP:
        return _onednn_product(weight, bias, functional.pad(rows, (0, 0, 0, -count % _ROW_STEP)))[:count]
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return result
