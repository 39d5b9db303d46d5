"""Real logs of every dialect: their totals, their layers, and what damage does to them."""

import gzip
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from cpudispatch import logs
from cpudispatch.errors import Error
from cpudispatch.logs import events
from cpudispatch.logs.compare import compare
from cpudispatch.logs.findings import find
from cpudispatch.logs.summary import Summary, Tally
from cpudispatch.problem import ConvNode, ConvTransposeNode

SAMPLES = Path(__file__).parent / "samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
ZOO = json.loads((SAMPLES / "zoo_layers.json").read_text())


def summarise(source):
    summary = Summary()
    summary.add(source, "log")
    return summary


@pytest.mark.parametrize("name", EXPECTED)
def test_totals(name):
    expected = EXPECTED[name]
    reader = logs.read(SAMPLES / name)
    records = list(reader)
    assert reader.incomplete == 0
    assert len(records) == expected["executed"]
    assert sum(record.time_ms for record in records) == pytest.approx(expected["total_ms"], abs=1e-5)
    for table, attribute in (("impls", "impl_name"), ("kinds", "kind")):
        for key, totals in expected[table].items():
            times = [record.time_ms for record in records if getattr(record, attribute) == key]
            assert {"count": len(times), "ms": sum(times)} == pytest.approx(totals, abs=1e-5)

    asides = summarise(SAMPLES / name).asides
    graph = asides.get(events.GRAPH, Tally())
    assert graph.calls == expected.get("graph_executed", 0)
    assert graph.total_ms == pytest.approx(expected.get("graph_ms", 0))
    assert asides.get(events.NOT_RUN, Tally()).calls == expected.get("not_run", 0)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "dnn" in name])
def test_every_forward_convolution_and_product_has_a_node(name):
    for record in logs.read(SAMPLES / name):
        multiplies = record.kind in ("convolution", "deconvolution", "inner_product", "matmul", "gemm_api")
        assert (record.node is not None) == (multiplies and "backward" not in record.propagation)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "dnn" in name])
def test_every_backward_convolution_is_a_problem(name):
    records = [record for record in logs.read(SAMPLES / name) if record.kind.endswith("convolution")]
    for direction in ("backward_data", "backward_weights"):
        found = logs.problems(SAMPLES / name, backward=True)
        counts = [count for node, count in found if node.log_propagation == direction]
        assert sum(counts) == sum(record.propagation == direction for record in records)


@pytest.mark.parametrize("layer", ZOO, ids=[layer["layer"] for layer in ZOO])
@pytest.mark.parametrize("run", ["avx2", "channels_last"])
def test_zoo_layers_are_rebuilt_exactly(run, layer):
    records = logs.read(SAMPLES / f"onednn_3.12_torch_zoo_{run}.log")
    (node,) = {record.node for record in records if record.problem == layer["descriptor"]}

    batch, channels, *size = layer["input"]
    channels_last = run == "channels_last" and len(size) > 1  # PyTorch has no such layout in 1-D
    arguments = [(batch, *size, channels) if channels_last else layer["input"], layer["weight"]]
    arguments += [layer[name] for name in ("stride", "padding", "dilation", "groups")]
    if layer["transposed"]:
        extra = layer["output_padding"]
        expected = ConvTransposeNode(*arguments, output_padding=extra, channels_last=channels_last)
    else:
        expected = ConvNode(*arguments, channels_last=channels_last)
    assert node == expected
    assert repr(node) == repr(expected)
    assert list(node.output_size) == layer["output"][2:]


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "markdown": lambda text: f"My log:\n```\n{text.rstrip()}```\nThanks, all".encode(),
    "indented": lambda text: text.replace("\n", " \n    ").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "other bytes around": lambda text: b"caf\xe9\n" + text.encode() + b"\n\xff\x00\n",
    "coloured": lambda text: text.replace("\n", "\x1b[0m\n\x1b[1;32m").encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_log_as_people_save_it_reads_the_same(way, tmp_path):
    for name in EXPECTED:
        (tmp_path / "log").write_bytes(SAVED_AS[way]((SAMPLES / name).read_text(encoding="utf-8")))
        reader = logs.read(tmp_path / "log")
        assert list(reader) == list(logs.read(SAMPLES / name)), name
        assert reader.incomplete == 0, name


@pytest.mark.parametrize("name", [name for name in EXPECTED if EXPECTED[name]["executed"]])
def test_a_cut_log_gives_only_true_records(name):
    text = (SAMPLES / name).read_text(encoding="utf-8")
    whole = list(logs.read(io.StringIO(text)))
    for length in random.Random(name).sample(range(len(text)), 25):
        records = list(logs.read(io.StringIO(text[:length])))
        # A cut inside a line's last field leaves a valid line, so that one field may be short.
        if records and records[-1] != whole[len(records) - 1]:
            last, true = records.pop(), whole[len(records)]
            assert (last.kind, last.problem, last.layer) == (true.kind, true.problem, true.layer)
            assert last.time_ms <= true.time_ms and true.impl_name.startswith(last.impl_name)
        assert records == whole[: len(records)]


def test_a_cut_gzip_file_gives_what_it_holds(line):
    packed = gzip.compress("".join(line(ms=n + 0.5) for n in range(5000)).encode())
    reader = logs.read(io.BytesIO(packed[: len(packed) // 2]))
    times = [record.time_ms for record in reader]
    assert len(times) > 2000 and times == [n + 0.5 for n in range(len(times))]
    assert reader.incomplete == 1


@pytest.mark.parametrize("position", [2, 12, -6])
def test_damaged_gzip_data_is_an_error(line, position):
    packed = bytearray(gzip.compress(line().encode() * 100))
    packed[position] ^= 0xFF
    with pytest.raises(Error, match="gzip data of the stream is damaged"):
        list(logs.read(io.BytesIO(packed)))


def mutate(data, rng):
    pieces = [
        b",",
        b";",
        b":",
        b"\n",
        b"0",
        b"-",
        b"9" * 30,
        b"e999",
        b"nan",
        b"x",
        b" ",
        b'"',
        b"\xff",
        b"\0",
    ]
    data = bytearray(data)
    for _ in range(rng.choice([1, 10, 100])):
        start = rng.randrange(len(data) + 1)
        elsewhere = rng.randrange(len(data) + 1)
        new = rng.choice([rng.choice(pieces), b"", data[elsewhere : elsewhere + 60], "²٣".encode()])
        data[start : start + rng.choice([0, 1, 1, 5, 30])] = new
    return bytes(data)


@pytest.mark.parametrize("name", EXPECTED)
def test_mutations_never_crash(name):
    rng = random.Random(name)
    clean = summarise(SAMPLES / name)
    for _ in range(12):
        data = mutate((SAMPLES / name).read_bytes(), rng)
        try:
            records = list(logs.read(io.BytesIO(data)))
        except Error as error:
            assert "lacks the column" in str(error)  # a garbled name could stand for any column
            continue
        summary = summarise(io.BytesIO(data))
        assert all(0 <= record.time_ms < float("inf") for record in records)
        assert len(records) == sum(tally.calls for _, tally in summary.executions())
        assert all(finding.time_ms >= 0 for finding in find(summary))
        assert sum(pair.after.tally.calls for pair in compare(clean, summary) if pair.after) == len(records)


def test_reading_loads_no_compiler():
    code = (
        "import sys, cpudispatch.logs; assert cpudispatch.logs.problems(sys.argv[1]);"
        "print(sorted({'numba', 'llvmlite'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", code, SAMPLES / "mkldnn_1.0_mxnet.log"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"
