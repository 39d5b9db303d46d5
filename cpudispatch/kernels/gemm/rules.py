"""Which kernel type a product gets, and in what tiles and chunks.

After Arm Compute Library's GEMM kernel selection: each instruction set has a selector, with one rule for
each class of types over `(m, n, k, is_rhs_constant)`. The limits are the sizes at which the kernel types
changed places in `python -m benchmarks.gemm_rules`; docs/matrix-products.md says on which CPU.
"""

from dataclasses import dataclass
from math import prod

from ...base.symbols import example
from ...compile.drivers import ceil_div
from ...machine.isa import Isa
from ..extents import balanced
from ..family import Target
from ..tile.generator import BAND
from ..tile.outlier_split import UNIT
from .product import KERNEL_TYPES, NATIVE, RESHAPED, RESHAPED_ONLY_RHS, GemmPlan, Product

_NARROW = 320  # the most columns of `a` at which `a.T @ a` is faster with nothing packed


@dataclass(frozen=True)
class Rule:
    """The choice for one class of types. Each limit is the last size at which packing does not pay."""

    native_rows: int  # rows of A that share a right side that changes
    native_size: int  # multiplications in one small product
    unpacked_columns: int  # columns of B that share a row of A
    unpacked_rows: int  # rows of A, however many columns share them
    tile: tuple[int, int]  # (rows, vectors) of a large product: the fastest whose sums stay in registers

    def __call__(self, m: int, n: int, k: int, is_rhs_constant: bool) -> tuple[str, str]:
        """The kernel type, and the clause that chose it."""
        if n == 1:
            return NATIVE, "n = 1"
        if not is_rhs_constant and m <= self.native_rows:
            return NATIVE, f"m <= {self.native_rows} and the right side changes"
        if not is_rhs_constant and m * n * k <= self.native_size:
            return NATIVE, f"m*n*k <= {self.native_size} and the right side changes"
        if m <= self.unpacked_rows:
            return RESHAPED_ONLY_RHS, f"m <= {self.unpacked_rows}"
        if n <= self.unpacked_columns:
            return RESHAPED_ONLY_RHS, f"n <= {self.unpacked_columns}"
        return RESHAPED, f"m > {self.unpacked_rows} and n > {max(1, self.unpacked_columns)}"


SELECTORS: dict[str, dict[str, Rule]] = {
    "avx2": {
        "f32": Rule(8, 96**3, 512, 8, (6, 2)),
        "f16": Rule(3, 32**3, 0, 1, (6, 2)),
        "q8": Rule(2, 16**3, 0, 1, (6, 2)),
    },
    "avx": {
        "f32": Rule(4, 64**3, 512, 2, (5, 2)),
        "f16": Rule(1, 4**3, 0, 1, (5, 2)),
        "q8": Rule(1, 4**3, 0, 1, (3, 3)),
    },
    "sse42": {
        "f32": Rule(4, 64**3, 1024, 12, (3, 3)),
        "f16": Rule(1, 4**3, 0, 1, (3, 3)),
        "q8": Rule(1, 4**3, 0, 1, (3, 3)),
    },
    "uni": {
        "f32": Rule(4, 96**3, 1024, 12, (3, 3)),
        "f16": Rule(1, 4**3, 0, 1, (3, 3)),
        "q8": Rule(1, 4**3, 0, 1, (3, 3)),
    },
    # These two have not been timed. They have avx2's limits, and tiles for their 32 registers.
    "avx512": {
        "f32": Rule(8, 96**3, 512, 8, (6, 4)),
        "f16": Rule(3, 32**3, 0, 1, (6, 4)),
        "q8": Rule(2, 16**3, 0, 1, (5, 4)),
    },
    "asimd": {
        "f32": Rule(8, 96**3, 512, 8, (5, 4)),
        "f16": Rule(3, 32**3, 0, 1, (5, 4)),
        "q8": Rule(2, 16**3, 0, 1, (6, 3)),
    },
}


def choose(product: Product, isa: Isa) -> tuple[str, str]:
    """The kernel type for a product, and why."""
    rule = SELECTORS[isa.name][product.type_class]
    kernel, clause = rule(product.m, product.n, product.k, product.is_rhs_constant)
    reason = f"the {isa.name} selector's {product.type_class} rule chose {kernel}, since {clause}"
    if (
        product.is_lower
        and not product.a.has_dense_rows
        and product.b.has_dense_rows
        and product.n <= _NARROW
    ):
        return NATIVE, "both sides of a narrow symmetric product are read along the same rows"
    is_small = product.m > rule.native_rows and product.n > 1
    if kernel == NATIVE and is_small and product.takes_dot_products:
        # Each dot product ends in a sum across lanes, which for more rows costs more than packing.
        kernel = RESHAPED_ONLY_RHS if product.type_class == "f32" else RESHAPED
        reason += f"; but the right side is transposed, so it is {kernel}"
    while obstacle := product.obstacle(kernel, isa):
        kernel = KERNEL_TYPES[KERNEL_TYPES.index(kernel) + 1]
        reason += f"; but {obstacle}, so it is {kernel}"
    return kernel, reason


def seconds_on_one_thread(product: Product, target: Target) -> float:
    """A rough time, for whether threads are worth waking: the products, or the operands' way from L3."""
    m, n, k, matrices = example((product.m, product.n, product.k, prod(product.batch)))
    isa, costs = product.kernel_isa(target.isa), target.costs
    lanes, rate = isa.lanes(product.sum_dtype), costs.rates[product.dot(RESHAPED, isa).name]
    compute = m * (n if n == 1 else max(n, lanes)) * k / (lanes * costs.fmas * rate)
    size = (
        m * k * product.a.dtype.itemsize + k * n * product.b.dtype.itemsize + m * n * product.y.dtype.itemsize
    )
    return costs.seconds(matrices * (max(compute, size / costs.from_l3) + costs.matrix))


def widest_tile(product: Product, isa: Isa, rows: int) -> int:
    """How many vectors wide a tile of so many rows can be, up to where more would gain nothing.

    Beside the sums go the tile's shorter side, one vector of its longer side, and perhaps a product.
    """
    spare = isa.registers - (1 if product.dot(RESHAPED, isa).is_fused else 2)
    useful = range(8 if rows == 1 else 4, 1, -1)
    return next((vectors for vectors in useful if rows * vectors + min(rows, vectors) <= spare), 1)


def _tile(product: Product, kernel: str, isa: Isa) -> tuple[int, int]:
    m, n, lanes = max(1, product.m), product.n, isa.lanes(product.sum_dtype)
    if kernel == NATIVE and product.takes_dot_products:
        rows = balanced(m, 8 if n == 1 else 3 if isa.registers < 32 else 4)
        return rows, max(1, min(n, widest_tile(product, isa, rows)))
    rows, vectors = SELECTORS[isa.name][product.type_class].tile
    if m <= 2 * rows and balanced(m, rows) < rows:
        rows = balanced(m, rows)
        # Packed weights keep their width for any number of rows, so that one copy serves all.
        vectors = vectors if product.is_rhs_constant else max(vectors, widest_tile(product, isa, rows))
    elif product.k <= 16 and product.type_class == "f32" and widest_tile(product, isa, 3) > vectors:
        # So shallow a tile is mostly its stores, and a low, wide one has the fewest addresses to work out.
        rows, vectors = (3, widest_tile(product, isa, 3)) if n >= 4 * lanes else (rows, vectors)
    vectors = balanced(ceil_div(n, lanes), vectors)
    if vectors == 1 and m >= 8:
        rows = 8
    return rows, vectors * lanes


def plan_for(product: Product, kernel: str, target: Target, tile: tuple[int, int] | None = None) -> GemmPlan:
    """The chunks that suit a kernel type and a tile of (rows, columns), or the tile that suits it too."""
    isa = product.kernel_isa(target.isa)
    rows, width = tile or _tile(product, kernel, isa)
    m, n, k = max(1, product.m), max(1, product.n), product.k
    size = 2 if product.is_quantized else product.sum_dtype.itemsize  # of an element of packed A
    room = min(target.l2_bytes // 2, 512 << 10)  # for the operand that is used again and again
    columns, prefetch, streams = 8192, 0, 1

    if kernel == NATIVE and product.takes_dot_products:
        depth = 32768 if m <= rows or n <= width else 4096 // size
        height = room // (min(max(k, 1), depth) * size)
    elif kernel == NATIVE and product.is_lower:
        depth, height = 96, 2 * rows
    elif kernel == NATIVE:
        # A large B is read along its rows, a few at a time, while the sums wait in cache.
        is_streamed = n * k * product.b.dtype.itemsize > room // 4 and n > 2 * width
        depth, height = BAND if is_streamed else 512, 48
        if is_streamed and m == 1 and k >= 8 * BAND and tile is None:
            width = 2 * isa.lanes(product.sum_dtype)  # a band of one row is 4% faster in short steps
    elif product.is_rhs_constant and m <= 2 * rows:
        depth, height = 32768 if m <= rows else 4096, 2 * rows
        if m <= rows and n * k * product.b.dtype.itemsize > target.l2_bytes:
            # Each weight is used once. With more rows, the inputs and addresses of streams crowd each other.
            prefetch, streams = (0, 4) if m <= 2 else (1024, 2) if m <= 4 else (2048, 1)
            prefetch, streams = (4096, 1) if target.costs.streams == 1 else (prefetch, streams)
        elif m <= 2 and target.costs.streams == 1 and width >= 4 * isa.lanes(product.sum_dtype):
            prefetch = 4096
        elif m <= 2:  # several panels at once hide the latency of so few sums
            streams = max(1, widest_tile(product, isa, rows) * isa.lanes(product.sum_dtype) // width)
    else:
        # A right side that changes is packed a chunk at a time, which stays in L3.
        # A narrow one has room for more depth, which spares a pass over the sums.
        changing_depth = 512 if n <= 32 else 384
        depth = 3072 // size if product.is_rhs_constant else changing_depth * max(1, 4 // size)
        columns = columns if product.is_rhs_constant else 1024
        chunk = balanced(k, depth, 4)
        height = room // (chunk * size)
        if product.b.dtype == product.sum_dtype:
            height = min(height, 60)  # enough to hide the weights' way from memory, and half of L2 stays free
        if product.is_lower:  # a chunk's columns reach as far as its last row needs
            height = min(height, max(2 * rows, m // 24))
        if chunk * size <= 256:
            # With so little depth the time goes into writing C, which is fastest along its rows.
            # Four tiles are enough to share the widening of 16-bit weights.
            height = rows * (4 if product.type_class == "f16" else 2)
        elif n <= width and kernel == RESHAPED:
            height = 2 * rows  # packed rows are used once, so they need not leave L1

    return GemmPlan(
        kernel=kernel,
        tile_rows=rows,
        tile_columns=width,
        row_chunk=balanced(m, min(height, 1008), rows),
        column_chunk=balanced(n, min(columns, 8192), width),
        depth_chunk=balanced(k, depth, UNIT if product.is_quantized and kernel == RESHAPED else 4),
        prefetch=prefetch,
        streams=streams,
    )
