"""Reading assembly: what each instruction set must and must not have, and the loop that does the work."""

import re

# For each: the multiplication that its float kernels must use, and what must appear in no kernel.
INSTRUCTIONS = {
    "sse42": (r"\tmulp[sd]\t.*%xmm", r"\n\tv[a-z]|%[yz]mm"),
    "avx": (r"\tvmulp[sd]\t.*%ymm", r"\tvfn?m(add|sub)|\tvpbroadcast|\tvcvtph2ps|%zmm"),
    "avx2": (r"\tvfmadd\d+p[sd]\t.*%ymm", r"%zmm|%k[0-7]"),
    "avx512": (r"\tvfmadd\d+p[sd]\t.*%zmm", r"\tvpdp"),
    "asimd": (r"\tfmla\tv\d+\.(4s|2d)", r"\t[su]dot\t|\bz\d+\."),
}
MULTIPLICATION = re.compile(r"\t(v?mulp[sd]|vfmadd\d+p[sd]|fmla|v?pmaddwd|[su]?mlal?2?)\t")
# A vector written to the stack. Reading one back costs no more than reading an operand.
SPILL = re.compile(r"%[xyz]mm\d+, -?\d*\(%rsp\)|\tst(r|p|ur)\tq\d+.*\[sp")


def hot_loop(text):
    """Of the loops without a branch inside, the one with the most multiplications; or nothing."""
    loops = re.findall(
        r"^(\.?LBB\w+):.*\n((?:\t.*\n)*?\t(?:j|b\.|cb|tb)\w+\t(?:.*, )?\1\n)", text, re.MULTILINE
    )
    bodies = [body for _, body in loops if MULTIPLICATION.search(body)]
    return max(bodies, key=lambda body: len(MULTIPLICATION.findall(body)), default="")
