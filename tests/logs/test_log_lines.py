"""Single records: the dialects that have no sample, damage, and the nodes that come out."""

import io
import itertools
import json
import re
import tracemalloc

import pytest

from cpudispatch import logs
from cpudispatch.errors import Error
from cpudispatch.impl_type import ImplDescType
from cpudispatch.logs.summary import Summary
from cpudispatch.problem import ConvNode, FullyConnectedNode, GemmNode

TENSORS = "src_f32::blocked:ab:f0 wei_f32::blocked:ab:f0 dst_f32::blocked:ab:f0"
MATMUL = f"matmul,gemm:jit,undef,{TENSORS},,,4x8:8x6"


def read(text, **options):
    reader = logs.read(io.StringIO(text), **options)
    return list(reader), reader.incomplete


def only(text):
    (record,), incomplete = read(text)
    assert incomplete == 0
    return record


@pytest.mark.parametrize(
    "text",
    [
        f"dnnl_verbose,exec,cpu,{MATMUL}:4x6,2.5",
        f"dnnl_verbose,exec,cpu,matmul,gemm:jit,undef,{TENSORS},oscale:0:2;,,m4n6k8,2.5",
        f"onednn_verbose,primitive,exec,cpu,{MATMUL},2.5",
        f"onednn_verbose,1700000000000.250000,primitive,exec,cpu,{MATMUL},2.5",
        f"onednn_verbose,v0,exec,cpu,{MATMUL},2.5",
        f"onednn_verbose,v1,1700000000000,250000,primitive,exec,cpu,{MATMUL},2,5",
        f"onednn_verbose,exec,cpu,gemm_api,,undef,{TENSORS},,4x8:8x6,2.5",
        f"onednn_verbose,exec,cpu,gemm_api,,undef,{TENSORS},,4x8:8x6,2,5",
        f"[rank 3, pid 12] 45%|##  | onednn_verbose,exec,cpu,{MATMUL},2.5",
        f"| `onednn_verbose,exec,cpu,{MATMUL},2.5` |",
        f"onednn_verbose,exec,cpu,{MATMUL},2,5  <-- slow, was 1,2",
        f"onednn_verbose,exec,cpu,{MATMUL},2.5,,,",
        json.dumps({"log": f"onednn_verbose,exec,cpu,{MATMUL},2.5\n", "stream": "stdout"}),
    ],
)
def test_spellings_of_one_product(text):
    record = only(text)
    assert (record.node, record.time_ms) == (GemmNode(4, 6, 8), 2.5)


@pytest.mark.parametrize(
    "printed, ms", [("0", 0), ("12", 12), ("1e+06", 1e6), ("1,5e-05", 1.5e-5), ("3,07", 3.07)]
)
@pytest.mark.parametrize("problem", ["32", "2x32"])
def test_times_beside_a_problem_that_is_a_number(line, problem, printed, ms):
    record = only(line(kind="reorder", problem=problem, ms=printed))
    assert (record.problem, record.time_ms) == (problem, ms)


def test_decimal_commas_in_other_fields(line):
    record = only(line(attrs="attr-post-ops:eltwise_relu:0,25", aux="alpha:0,5 beta:0", ms="7,125"))
    assert (record.node.activation, record.time_ms) == (("leaky_relu", 0.25), 7.125)


@pytest.mark.parametrize("problem", ["32", "2x32", "mb2ic8oc8"])
def test_a_record_cut_before_its_time_is_incomplete(line, problem):
    text = line(problem=problem)
    for length in range(len("onednn_verbose,"), text.rindex(",") + 2):
        assert read(text[:length]) == ([], 1), text[:length]


@pytest.mark.parametrize("ms", ["nan", "inf", "-1", "1e+999", "1.", "1.5.2", "1_0", "1.5Epoch", "..."])
def test_a_garbled_time_is_incomplete(line, ms):
    assert read(line(ms=ms)) == ([], 1)


def test_records_that_share_a_line(line):
    records, incomplete = read(line(ms=1).strip() + " " + line(ms=2).strip() + line(ms=3))
    assert ([record.time_ms for record in records], incomplete) == ([1, 3], 1)


@pytest.mark.parametrize(
    "text",
    [
        "primitive,exec:check,primitive,unused argument (80),src\\common\\types.cpp:136",
        "primitive,exec:external,SomeKernel/a64_sgemm,0.25",
        f"primitive,create:start,cpu,{MATMUL}",
        f"primitive,create_nested:cache_miss,cpu,{MATMUL},0.25",
        f"primitive,create:persistent_cache_hit,cpu,{MATMUL},0.25",
        f"ukernel,exec,cpu,brgemm,,undef,{TENSORS},,bs:1 beta:0,4x8:8x6,0.25",
        "common,error,runtime,no device, sorry,src/common/engine.cpp:12",
        "info,gpu,engine,0,name:Some GPU,driver_version:1.2,3",
    ],
)
def test_lines_that_are_no_executions(text):
    assert read(f"onednn_verbose,v1,{text}\n") == ([], 0)


@pytest.mark.parametrize("engine", ["gpu", "gpu:1", "cpu2gpu", "gpu2cpu"])
def test_gpu_lines_are_kept_apart(line, engine):
    text = line(engine=engine, impl="ocl:ref:any")
    assert read(text) == ([], 0)
    (record,), _ = read(text, include_gpu=True)
    assert (record.engine, record.impl_type, record.node) == (engine, ImplDescType.unknown, None)


@pytest.mark.parametrize(
    "attrs, residual, activation",
    [
        ("attr-scratchpad:user attr-post-ops:sum+eltwise_relu ", True, "relu"),
        ("scratchpad_mode:user;post_ops:'sum;eltwise_bounded_relu:6;';", True, "relu6"),
        ("attr-post-ops:eltwise_clip_v2:-1:1e+06", False, ("clip", -1, 1e6)),
        ("attr-post-ops:eltwise_swish:1+binary_add:f32:2", False, "silu"),
        ("attr-post-ops:binary_mul:f32:2+eltwise_relu", False, None),
        ("attr-post-ops:sum:0.5", False, None),
    ],
)
def test_post_ops(line, attrs, residual, activation):
    expected = ConvNode((1, 8, 9, 9), (16, 8, 3, 3), padding=1, residual=residual, activation=activation)
    assert only(line(attrs=attrs)).node == expected


@pytest.mark.parametrize(
    "fields, node",
    [
        (
            {
                "kind": "inner_product",
                "problem": "mb2ic8ih3iw3oc5",
                "src": "u8::blocked:acdb",
                "wei": "s8:a:blocked:ab",
            },
            FullyConnectedNode((2, 3, 3, 8), (5, 72), dtype="uint8", weight_dtype="int8", channels_last=True),
        ),
        (
            {
                "kind": "matmul",
                "problem": "3x4x8:3x8x6",
                "src": "f16::blocked:bac",
                "wei": "f16::blocked:acb",
            },
            GemmNode(4, 6, 8, batch=(3,), dtype="float16", transpose_b=True),
        ),
        (
            {"kind": "matmul", "problem": "4x8:8x6", "wei": "f32:p:blocked:BA16a64b"},
            GemmNode(4, 6, 8, is_rhs_constant=True),
        ),
        ({"kind": "matmul", "problem": "4x8:8x6", "wei": "u4::blocked:ba"}, None),
        ({"kind": "matmul", "problem": "*x8:8x6"}, None),
        ({"kind": "convolution", "problem": "4x8:8x6"}, None),
        ({"prop": "backward_data"}, None),
    ],
)
def test_nodes(line, fields, node):
    assert only(line(**fields)).node == node


def test_an_old_integer_kernel_gives_its_types():
    record = only(
        "mkldnn_verbose,exec,convolution,jit_int8:avx512_core,forward_inference,fsrc:nhwc fwei:OIhw4i16o4i,"
        "alg:convolution_direct,mb1_g1ic16oc16_ih9oh9kh1sh1dh0ph0_iw9ow9kw1sw1dw0pw0,0.5"
    )
    assert record.node == ConvNode(
        (1, 9, 9, 16), (16, 16, 1, 1), dtype="uint8", weight_dtype="int8", channels_last=True
    )


@pytest.mark.parametrize(
    "text",
    [
        "a;b: c EXECUTED       layerType: Convolution  realTime: 2500   cpu: 2500   execType: jit_avx2_FP32",
        "[ INFO ] a;b: cEXECUTED layerType: Convolution execType: jit_avx2_FP32 "
        "realTime (ms): 2,5 cpuTime (ms): 1",
        "a;b: c;EXECUTED;Convolution;jit_avx2_FP32;2.5;2.5;",
        "layerName,execStatus,layerType,execType,realTime (ms)\n"
        '"a;b: c",EXECUTED,Convolution,jit_avx2_FP32,"2,5"',
        'layerName,execStatus,layerType,execType,realTime (ms),cpuTime (ms),"proportion (%)\n"\r\n'
        "a;b: c,Status.EXECUTED,Convolution,jit_avx2_FP32,2.500,2.500,9.00%",
        "layerName;execStatus;layerType;execType;numaId;realTime (ms);cpuTime (ms)\n"
        "a;b: c;EXECUTED;Convolution;jit_avx2_FP32;0;2.5;2.5",
        '{"avg_performance":{"nodes":[{"cpu_time":1,"exec_type":"jit_avx2_FP32","name":"a;b: c",'
        '"node_type":"Convolution","real_time":2.5,"status":"EXECUTED"}]}}',
    ],
)
def test_spellings_of_one_openvino_row(text):
    record = only(text)
    assert (record.layer, record.kind, record.time_ms, record.node) == ("a;b: c", "Convolution", 2.5, None)
    assert record.impl_type == ImplDescType.jit_avx2


@pytest.mark.parametrize(
    "text",
    [
        "c  EXECUTED  layerType: Convolution  realTime: 25",
        "c  Status.EXECUTED  layerType: Convolution  execType: jit_avx2_f32  realTime (ms): 2",
        "c  Status.EXECUTED  lay",
        "c;EXECUTED;Convolution;jit_avx2_FP32;2",
        '{"detailed_performance": [{"nodes": [{"name": "c", "exec_type": "jit',
    ],
)
def test_a_cut_openvino_row_is_incomplete(text):
    assert read(text) == ([], 1)


@pytest.mark.parametrize("kernel", ["convolution_gpu_ref", "jit:ir__f16", "GPU"])
def test_openvino_gpu_rows_are_kept_apart(kernel):
    records, _ = read(f"c;EXECUTED;Convolution;{kernel};2.5;0.1", include_gpu=True)
    assert [record.engine for record in records] == ["gpu"]


def test_reading_is_lazy_and_leaves_a_stream_open(line):
    for stream in (io.StringIO(line() * 1000), io.BytesIO(line().encode() * 1000)):
        reader = logs.read(stream)
        next(reader)
        assert stream.tell() < 50_000
        assert len(list(reader)) == 999
        assert not stream.closed


def test_memory_does_not_grow_with_the_lines(line, tmp_path):
    times = itertools.count(0.5)
    text = "".join(
        line(ms=next(times)).replace("v1,", f"v1,{n}.5,") + line("create:cache_hit") for n in range(10_000)
    )
    (tmp_path / "log").write_text(text)
    summary = Summary()
    tracemalloc.start()
    summary.add(tmp_path / "log", "log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [tally.calls for _, tally in summary.executions()] == [10_000]
    assert peak < 300_000


def test_problems_counts_equal_nodes_together(line):
    text = line() + line(impl="ref:any") + line(prop="backward_data") + line(kind="matmul", problem="4x8:8x6")
    conv = ConvNode((1, 8, 9, 9), (16, 8, 3, 3), padding=1)
    assert logs.problems(io.StringIO(text)) == [(conv, 2), (GemmNode(4, 6, 8), 1)]


def test_problems_of_a_file_that_is_no_log():
    with pytest.raises(Error, match="no oneDNN or OpenVINO records.*ONEDNN_VERBOSE=1"):
        logs.problems(io.StringIO("hello\n"))


COUNTERS = {
    "layerName": "c1",
    "execStatus": "Status.EXECUTED",
    "layerType": "Convolution",
    "execType": "jit_avx2_FP32",
    "realTime (ms)": "2.5",
    "cpuTime (ms)": "4.5",
}


def table(columns, delimiter=";"):
    return f"{delimiter.join(columns)}\n\n{delimiter.join(columns.values())}\n"


@pytest.mark.parametrize("delimiter", ";,\t")
@pytest.mark.parametrize("missing", list(COUNTERS)[:5])
def test_a_missing_column_is_named(missing, delimiter):
    with pytest.raises(Error, match=re.escape(f"on line 2 lacks the column {missing!r}")):
        read("title\n" + table({k: v for k, v in COUNTERS.items() if k != missing}, delimiter))


@pytest.mark.parametrize(
    "text",
    [
        *(table({name: COUNTERS[name] for name in [*COUNTERS, *COUNTERS][i : i + 6]}) for i in range(6)),
        table({"": "0"} | COUNTERS | {"note": "slow"}, ","),
        table(dict(list(COUNTERS.items())[:5])),
        table({name.upper().replace("(", "_("): COUNTERS[name] for name in reversed(COUNTERS)}),
        "layerName;execStatus;lay\n" + ";".join(COUNTERS.values()),
    ],
)
def test_columns_are_found_by_name(text):
    record = only(text)
    assert [record.layer, record.kind, record.impl_name, record.time_ms] == [
        "c1",
        "Convolution",
        "jit_avx2_FP32",
        2.5,
    ]


@pytest.mark.parametrize("missing", ["name", "status", "node_type", "exec_type", "real_time"])
def test_a_missing_key_is_named(missing):
    row = {"name": "c", "status": "EXECUTED", "node_type": "Relu", "exec_type": "ref", "real_time": 1}
    del row[missing]
    with pytest.raises(Error, match=f"lack the key '{missing}'"):
        read(json.dumps({"avg_performance": {"nodes": [row, row]}}))


def test_a_stream_in_the_wrong_encoding():
    with pytest.raises(Error, match="the stream cannot be read: 'utf-8' codec"):
        list(logs.read(io.TextIOWrapper(io.BytesIO(table(COUNTERS).encode("utf-16")), "utf-8")))
