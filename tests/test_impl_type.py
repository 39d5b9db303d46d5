"""Flags, and their names as oneDNN, OpenVINO and we spell them. The expected flags are model-labelled."""

import itertools

import pytest

from cpudispatch.errors import ArgumentError, ArgumentTypeError
from cpudispatch.impl_type import ImplDescType, flag_names, format_impl_name, parse_impl_name


def test_values_are_those_of_mkldnn():
    names = "ref jit gemm sse42 avx avx2 avx512 blas any _1x1 _dw reorder winograd"
    names += " brgconv brgemm amx mlas sparse acl asimd kleidiai shl gv"
    assert [ImplDescType[name] for name in names.split()] == [1 << bit for bit in range(7, 30)]
    assert (ImplDescType.unknown, ImplDescType.undef) == (0, 1)
    assert ImplDescType.jit_uni_dw == 1 << 8 | 1 << 15 | 1 << 17


def test_every_member_formats_as_its_name_and_parses_back():
    for name, flags in ImplDescType.__members__.items():
        assert format_impl_name(flags) == name.lstrip("_")
        assert parse_impl_name(name) == flags


def test_every_pair_of_flags_survives_a_round_trip():
    singles = [ImplDescType(1 << bit) for bit in range(7, 30)]
    for a, b in itertools.combinations(singles, 2):
        assert parse_impl_name(format_impl_name(a | b)) == a | b


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("jit_1x1:sse41", "jit sse42 _1x1"),
        ("JIT_AVX2_dw_1x1_FP32", "jit avx2 _1x1 _dw"),
        ("brgemm:avx512_core_amx_int8", "brgemm avx512 amx"),
        ("brg_matmul:avx10_2", "brgemm avx512"),
        ("brg_conv_fwd:avx2_vnni_2", "brgconv avx2"),
        ("brg_deconv:avx2+brgconv_strided:avx2", "brgconv avx2"),
        ("brdgmm_dw:undef", "brgconv _dw"),
        ("conv:any+x64:gemm:jit", "jit gemm"),
        ("jit_uni_int8:avx2", "jit avx2"),
        ("jit_uni_ncsp:", "jit any"),
        ("jit_fp32_wino_2x3:avx512_core", "jit avx512 winograd"),
        ("ref_fused_convolution:any:jit_1x1:avx2:jit_dw:avx2", "jit avx2 _1x1 _dw"),
        ("nhwc_pooling:any", "ref any"),
        ("depthwise_convolution:acl", "acl _dw"),
        ("undef", "undef"),
        ("unknown_FP32", ""),
        ("preferred_company", ""),
        ("", ""),
    ],
)
def test_foreign_names(text, flags):
    assert flag_names(parse_impl_name(text)) == flags.split()


def test_bad_arguments():
    with pytest.raises(ArgumentTypeError, match="text"):
        parse_impl_name(b"jit")
    with pytest.raises(ArgumentTypeError, match="flags"):
        format_impl_name("jit")
    with pytest.raises(ArgumentError, match="0x4"):
        format_impl_name(4)
