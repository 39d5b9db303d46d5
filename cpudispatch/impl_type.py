"""The flags that describe an implementation, and their names.

Names and values are those of MKLDNN's `impl_desc_type`. The parser takes the spellings of oneDNN,
OpenVINO and this package. It matches whole words, so "brgemm" is no "gemm" and "avx10_2" no "avx".
"""

import difflib
import enum
import re
from numbers import Integral

from .errors import ArgumentError, ArgumentTypeError


class ImplDescType(enum.IntFlag):
    """An approach, an instruction set and a specialisation, as bits.

    >>> ImplDescType.jit | ImplDescType.avx2 | ImplDescType._1x1 == ImplDescType.jit_avx2_1x1
    True
    """

    unknown = 0
    undef = 1

    ref = 1 << 7
    jit = 1 << 8
    gemm = 1 << 9

    sse42 = 1 << 10
    avx = 1 << 11
    avx2 = 1 << 12
    avx512 = 1 << 13
    blas = 1 << 14
    any = 1 << 15

    _1x1 = 1 << 16
    _dw = 1 << 17
    reorder = 1 << 18
    winograd = 1 << 19

    brgconv = 1 << 20
    brgemm = 1 << 21
    amx = 1 << 22
    mlas = 1 << 23
    sparse = 1 << 24
    acl = 1 << 25
    asimd = 1 << 26
    kleidiai = 1 << 27
    shl = 1 << 28
    gv = 1 << 29
    fft = 1 << 30
    numba = 1 << 31

    ref_any = ref | any
    fft_any = fft | any

    gemm_any = gemm | any
    gemm_blas = gemm | blas
    gemm_avx512 = gemm | avx512
    gemm_avx2 = gemm | avx2
    gemm_avx = gemm | avx
    gemm_sse42 = gemm | sse42
    gemm_asimd = gemm | asimd

    jit_avx512 = jit | avx512
    jit_avx2 = jit | avx2
    jit_avx = jit | avx
    jit_sse42 = jit | sse42
    jit_asimd = jit | asimd
    jit_uni = jit | any

    jit_avx512_1x1 = jit | avx512 | _1x1
    jit_avx2_1x1 = jit | avx2 | _1x1
    jit_avx_1x1 = jit | avx | _1x1
    jit_sse42_1x1 = jit | sse42 | _1x1
    jit_asimd_1x1 = jit | asimd | _1x1
    jit_uni_1x1 = jit | any | _1x1

    jit_avx512_dw = jit | avx512 | _dw
    jit_avx2_dw = jit | avx2 | _dw
    jit_avx_dw = jit | avx | _dw
    jit_sse42_dw = jit | sse42 | _dw
    jit_asimd_dw = jit | asimd | _dw
    jit_uni_dw = jit | any | _dw

    jit_avx512_winograd = jit | avx512 | winograd
    jit_avx2_winograd = jit | avx2 | winograd
    jit_avx_winograd = jit | avx | winograd
    jit_sse42_winograd = jit | sse42 | winograd
    jit_asimd_winograd = jit | asimd | winograd
    jit_uni_winograd = jit | any | winograd


_T = ImplDescType

# Every single flag, in the order that a name spells them.
_SPELLING = (
    "undef ref jit brgconv brgemm gemm fft sparse sse42 avx avx2 avx512 amx asimd gv blas mlas acl kleidiai "
    "shl any _1x1 _dw winograd reorder numba"
).split()

_WORDS = {name.lstrip("_"): ImplDescType[name] for name in _SPELLING} | {
    "sse41": _T.sse42,
    "avx10": _T.avx512,  # oneDNN's AVX10 kernels are all 512 bits wide
    "uni": _T.any,
    "wino": _T.winograd,
    "depthwise": _T._dw,
    "igemm": _T.gemm,
    "brg": _T.brgemm,
    "brdgmm": _T.brgconv,
    "brgdeconv": _T.brgconv,
    # oneDNN names its plain C++ loops "simple", or after the layout that they walk.
    **dict.fromkeys(("simple", "nchw", "ncdhw", "nhwc", "ndhwc", "ncsp", "nspc"), _T.ref),
}
_LAYOUT_WORDS = frozenset(("nchw", "ncdhw", "nhwc", "ndhwc", "ncsp", "nspc"))
_INSTRUCTION_SETS = _T.sse42 | _T.avx | _T.avx2 | _T.avx512 | _T.asimd
_GENERATED = _T.jit | _T.brgconv | _T.brgemm


def parse_impl_name(text: str) -> ImplDescType:
    """Return the flags of an implementation's name, or `unknown` if it holds no known word.

    >>> parse_impl_name("jit_1x1:avx2") == parse_impl_name("jit_avx2_1x1_FP32") == ImplDescType.jit_avx2_1x1
    True
    """
    if not isinstance(text, str):
        raise ArgumentTypeError(f"text must be an implementation's name as a str, got {text!r}")
    text = re.sub(r"brg_((?:de)?conv)", r"brg\1", text.lower())
    # This wrapper is called "ref", but the kernels listed after it do the work.
    text = re.sub(r"ref_fused_convolution:any(?=:.)", "", text)
    words = set(re.findall(r"[a-z0-9]+", text))
    if any(_WORDS.get(word, 0) & _GENERATED for word in words):
        words -= _LAYOUT_WORDS
        words.discard("any")  # a wrapper's, as in "conv:any+jit:avx2"; portable generated code says "uni"

    flags = _T.unknown
    for word in words:
        flags |= _WORDS.get(word, _T.unknown)
    if "uni" in words and flags & _INSTRUCTION_SETS:
        flags &= ~_T.any  # a generator for all instruction sets, which has been given one
    if flags != _T.undef:
        flags &= ~_T.undef  # as in "brdgmm_dw:undef", where no instruction set is chosen yet
    return flags


def misspelling(text: str) -> str | None:
    """A hint if a word of a name is nearly a known one. Parsing skips it, as it does "FP32" or "core"."""
    for word in re.findall(r"[a-z0-9]+", text.lower()):
        if word not in _WORDS and not any(known.endswith(word) for known in _WORDS):
            for known in difflib.get_close_matches(word, _WORDS, n=1, cutoff=0.75):
                return f"{word!r} is no word of a name; did you mean {known!r}?"
    return None


def format_impl_name(flags: ImplDescType | int) -> str:
    """Return the name of a set of flags; the inverse of `parse_impl_name`.

    >>> format_impl_name(ImplDescType.jit | ImplDescType.any | ImplDescType._dw)
    'jit_uni_dw'
    """
    words = [name.lstrip("_") for name in flag_names(flags)]
    if int(flags) & _GENERATED:
        words = ["uni" if word == "any" else word for word in words]
    return "_".join(words) or "unknown"


def flag_names(flags: ImplDescType | int) -> list[str]:
    """The names of the single flags that are set, in the order that a name spells them."""
    if not isinstance(flags, Integral):
        raise ArgumentTypeError(f"flags must be an ImplDescType, got {flags!r}")
    names = [name for name in _SPELLING if int(flags) & ImplDescType[name].value]
    if sum(ImplDescType[name].value for name in names) != flags:
        raise ArgumentError(f"flags {int(flags):#x} has bits that ImplDescType does not define")
    return names
