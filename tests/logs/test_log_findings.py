"""Each finding appears where it should and nowhere else; two logs are matched by problem."""

import io
from pathlib import Path

import pytest

from cpudispatch.logs.compare import compare
from cpudispatch.logs.findings import find
from cpudispatch.logs.summary import Summary

SAMPLES = Path(__file__).parent / "samples"
AVX2 = "Intel AVX2"
AVX512 = "Intel AVX-512 with Intel DL Boost"
AMX = "Intel AVX10.1/512 and Intel AMX with bfloat16 and 8-bit integer support"


def summarise(source):
    summary = Summary()
    summary.add(io.StringIO(source) if isinstance(source, str) else source, "log")
    return summary


def rules(source):
    return [finding.rule for finding in find(summarise(source))]


def header(isa):
    return f"onednn_verbose,v1,info,cpu,isa:{isa}\n"


def test_findings_are_ranked_by_time():
    found = find(summarise(SAMPLES / "onednn_3.13_api_ref_fallback.log"))
    assert [finding.rule for finding in found] == ["reference", "im2col", "diagnostics"]
    assert [finding.time_ms for finding in found] == pytest.approx([266.68, 44.989957, 0])


@pytest.mark.parametrize(
    "kind, impl, expected",
    [
        ("convolution", "gemm:ref", ["reference"]),
        ("deconvolution", "conv:any+ref:any", ["reference"]),
        ("matmul", "ref_int8:any", ["reference"]),
        ("convolution", "gemm:blas", ["im2col"]),
        ("convolution", "indirect_gemm:acl", []),
        ("convolution", "brgconv:avx2", []),
        ("convolution", "ref_fused_convolution:any:jit_1x1:avx2:jit_dw:avx2", []),
        ("inner_product", "x64:gemm:jit", []),
        ("concat", "ref:any", []),
        ("sum", "simple:any", []),
    ],
)
def test_slow_code(line, kind, impl, expected):
    assert rules(line(kind=kind, impl=impl)) == expected
    assert rules(line(kind=kind, impl=impl, engine="gpu")) == []


def test_slow_code_in_openvino():
    text = "a;EXECUTED;Convolution;ref_any_FP32;5;5\nb;EXECUTED;Convert;ref_I8;9;9\n"
    (finding,) = find(summarise(text))
    assert (finding.rule, finding.details) == ("reference", ["a: 5.000 ms in 1 call"])


@pytest.mark.parametrize(
    "isa, fields, is_below",
    [
        (AVX512, {"impl": "jit:avx2"}, True),
        (AVX512, {"impl": "jit:avx512_common"}, False),
        (AVX512, {"impl": "jit:uni", "kind": "binary"}, False),
        (AVX2, {"impl": "jit:sse41"}, True),
        (AVX2, {"impl": "jit:avx", "kind": "pooling"}, False),
        ("Intel AVX", {"impl": "jit:avx"}, False),
        (AMX, {"impl": "brgconv:avx512_core"}, False),
        (AMX, {"impl": "brgconv:avx512_core_bf16", "src": "bf16::blocked:acdb"}, True),
        (AMX, {"impl": "brdgmm_dw:avx512_core_bf16", "src": "bf16::blocked:acdb"}, False),
        (AMX, {"impl": "brgconv:avx10_1_512_amx", "src": "bf16::blocked:acdb"}, False),
        ("AArch64 SVE (256 bits)", {"impl": "jit:sve_256"}, False),
    ],
)
def test_below_the_announced_isa(line, isa, fields, is_below):
    assert rules(header(isa) + line(**fields)) == ["below_isa"] * is_below
    assert rules(line(**fields)) == []


def test_without_a_header_other_kernels_show_the_isa():
    first, *_ = find(summarise(SAMPLES / "openvino_2026_mobilenet_v2_average_sse42.csv"))
    assert first.title == "Convolution ran on jit_sse42_1x1_f32, below the avx2 that other kernels use"


def test_each_run_in_a_file_is_held_to_its_own_header(line):
    assert rules(header(AVX2) + line() + header(AVX512) + line(impl="jit:avx512_core")) == []


@pytest.mark.parametrize("name", ["mkldnn_0.19_mxnet_create.log", "mkldnn_1.0_mxnet.log"])
def test_old_headers_announce_an_isa(name):
    assert "AVX2" in summarise(SAMPLES / name).files[0].header["isa"]


def test_reorders(line):
    assert rules(line(ms=99) + line(kind="reorder", problem="8x8", ms=1)) == []
    (finding,) = find(summarise(line(ms=6) + 2 * line(kind="reorder", problem="8x8", ms=2)))
    assert (finding.title, finding.time_ms) == ("reorders take 40% of the time", 4)
    assert finding.details == ["8x8, f32 abcd to f32 acdb: 4.000 ms in 2 calls"]


def test_creation_again_and_again(line):
    assert rules(line("create:cache_miss") + 9 * (line("create:cache_hit", ms=0.001) + line())) == []
    assert rules(9 * (line("create:cache_hit", ms=1) + line())) == ["recreated"]
    (finding,) = find(summarise(5 * (line("create:cache_miss", ms=2) + line())))
    assert (finding.rule, finding.time_ms) == ("recreated", 8)


def test_refusals_stand_under_the_slow_kernel_they_led_to():
    im2col, refusals = find(summarise(SAMPLES / "onednn_3.12_torch_all.log"))
    assert im2col.details[0].startswith("g3mb2_ic15oc21")
    assert "  not brdgmm_dw: multiple input/output channels detected" in im2col.details
    assert "  not jit_avx2_conv_kernel_f32: unsupported format tag" in im2col.details
    assert not any("jit_brdgmm_dw_conv" in detail for detail in im2col.details)  # the next layer's
    assert refusals.rule == "refusals"


def test_refusals_keep_to_their_direction(line):
    refusal = line("create:dispatch,convolution", impl="", ms="unsupported isa,src\\cpu\\some_conv.cpp:7")
    text = refusal + line(impl="ref:any", ms=2) + line(impl="ref:any", prop="backward_data", ms=1)
    forward, reason, backward = find(summarise(text))[0].details
    assert reason == "  not some_conv: unsupported isa" and "backward_data" in backward


def test_a_reason_keeps_its_commas():
    (finding,) = find(summarise(SAMPLES / "onednn_3.12_torch_dispatch_only.log"))
    assert any("f,t,l padding not supported" in detail for detail in finding.details)


def test_compare(line):
    gone, new, steady = (line(kind="matmul", problem=f"{m}x8:8x6") for m in (1, 2, 3))
    before = line(ms=50) + line(ms=1) + gone + steady
    after = 3 * line(impl="ref:any", prop="forward_training", ms=4) + new + 2 * steady
    pairs = compare(summarise(before), summarise(after))
    assert [(pair.verdict, pair.changed_impl, pair.ratio, pair.lost_ms) for pair in pairs] == [
        ("slower", True, 4, 9),
        ("new", False, None, 1.5),
        ("same", False, 1, 0),
        ("gone", False, None, -1.5),
    ]


def test_compare_matches_problems_across_releases():
    names = ("mkldnn_0.19_mxnet_create.log", "dnnl_2.4_mxnet_timestamps.log")
    pairs = compare(*(summarise(SAMPLES / name) for name in names))
    unmatched = [(pair.kind, pair.problem) for pair in pairs if not (pair.before and pair.after)]
    loosely_printed = ("reorder", "concat", "lrn")
    # The old MXNet skips the 3-D layer, and runs a transposed convolution as a backward pass.
    kinds = sorted(kind for kind, _ in unmatched if kind not in loosely_printed)
    assert kinds == ["convolution", "convolution", "deconvolution"]
