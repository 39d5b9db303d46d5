"""Measuring the shipped table of the machine that we run on: `cpudispatch tune --table`."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

from ..base.version import __version__
from ..impl_type import ImplDescType
from ..machine.cpu import cpu_brand, detect_cpu, usable_isas
from ..problem import GemmNode, Node, networks
from ..tuning import files, shipped
from ..tuning.lookup import forced_mode, key_for
from .ranking import target_for
from .search import Outcome
from .tuner import entry_for, measure

# The widths of MiniLM and of BERT-base; one token, as in decoding, and a typical sentence.
_TRANSFORMER_WIDTHS = (384, 768)
_TOKENS = (1, 128)


def standard_nodes(batches: tuple[int, ...], layouts: tuple[bool, ...]) -> Iterator[Node]:
    """The networks' layers for each batch size and value of `channels_last`, and transformers' GEMMs."""
    for batch in batches:
        for channels_last in layouts:
            for name in networks.NAMES:
                yield from (node for node, _ in networks.layers(name, batch, channels_last=channels_last))
    for width in _TRANSFORMER_WIDTHS:
        # An attention projection, the three of them as one, and the feed-forward pair.
        shapes = ((width, width), (3 * width, width), (4 * width, width), (width, 4 * width))
        yield from (GemmNode(m, n, k, is_rhs_constant=True) for m in _TOKENS for n, k in shapes)


def missing(nodes: list[Node], max_isa: str | None) -> list[Node]:
    """The entries that this machine's table lacks for these nodes, each as the node that is measured."""
    present = files.read(shipped.path_for(detect_cpu().hw_id)).entries
    wanted = dict.fromkeys(map(shipped.representative, nodes))
    return [node for node in wanted if _key(node, max_isa) not in present]


def add_to_table(node: Node, budget: float, cold: bool, max_isa: str | None) -> Outcome | str:
    """Measure a node against the estimate's choice and add it to the table, or say why not."""
    provenance = {"cpu": cpu_brand(), "cpudispatch": __version__, "llvmlite": version("llvmlite")}
    with forced_mode("off"):
        outcome = measure(node, budget, cold, max_isa)
    if isinstance(outcome, str):
        return outcome
    if not outcome.after.family.is_tuned:
        return f"{outcome.after.name} won, and another installation may have another BLAS"
    if outcome.after.type & ImplDescType.numba:
        return f"{outcome.after.name} won, but a first call must not wait for Numba"
    if outcome.after.target.isa != outcome.before.target.isa:
        return f"{outcome.after.name} won, but an entry must suit any activation"
    files.update(shipped.path_for(detect_cpu().hw_id), [entry_for(_key(node, max_isa), outcome)], provenance)
    return replace(outcome, after=replace(outcome.after, source="table"))


def _key(node: Node, max_isa: str | None) -> files.EntryKey:
    return key_for(node, target_for(usable_isas(max_isa)[0]))
