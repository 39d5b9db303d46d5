"""The step that completes a symmetric product: it copies the lower triangle to the upper."""

from ...compile.drivers import Record, call, ceil_div, fields, task
from ...machine.isa import Isa
from ...runtime.program import Step, resolve
from ..copying import moves
from ..copying.driver import SECONDS_PER_ELEMENT
from ..operands import Ref
from .product import Product

_STRIP = 16  # rows that one item writes


@task(fields("kernel y n row size"))
def _mirror(args: Record, frame: int, item: int, scratch: int) -> None:
    top, row, size = item * _STRIP, args.row, args.size
    rows, corner = min(_STRIP, args.n - top), resolve(frame, args.y) + top * (row + size)
    for i in range(rows - 1):
        diagonal = corner + i * (row + size)
        call(args.kernel, diagonal + row, diagonal + size, 1, 1, rows - 1 - i, 0, 0, row, 0, 0, size)
    rest = args.n - top - rows
    if rest:
        call(
            args.kernel, corner + rows * row, corner + rows * size, 1, rows, rest, 0, size, row, 0, row, size
        )


def mirror_step(product: Product, isa: Isa, y: Ref) -> Step:
    dtype, n = product.y.dtype, product.n
    args = {"kernel": moves.copier(isa, dtype, dtype), "y": y, "n": n, "row": product.y.row}
    return Step(_mirror, args | {"size": dtype.itemsize}, ceil_div(n, _STRIP), n * n * SECONDS_PER_ELEMENT)
