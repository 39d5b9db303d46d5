"""`cpudispatch parse`: the flags in implementation names."""

import click

from ..impl_type import flag_names, format_impl_name, parse_impl_name
from .output import json_option, print_json, print_table


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@json_option
def command(names: tuple[str, ...], as_json: bool) -> None:
    """Show the flags of implementation names.

    A NAME is spelled as by oneDNN (jit_1x1:avx2), OpenVINO (jit_avx2_1x1_FP32) or cpudispatch.
    """
    parsed = [(text, parse_impl_name(text)) for text in names]
    if as_json:
        print_json(
            [
                {
                    "text": text,
                    "name": format_impl_name(flags),
                    "flags": flag_names(flags),
                    "value": int(flags),
                }
                for text, flags in parsed
            ]
        )
        return
    rows = [
        (text, format_impl_name(flags), " ".join(flag_names(flags)), hex(flags)) for text, flags in parsed
    ]
    print_table(["Text", "Name", "Flags", ">Value"], rows)
