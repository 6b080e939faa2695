"""``torchvf equations``."""

from argparse import Namespace

from torchvf.cli import tables
from torchvf.data.writing import check_target, replacing
from torchvf.fields.storage import load


def run(arguments: Namespace) -> None:
    output = arguments.output
    if output is not None:
        check_target(output, [arguments.field])
    suffixes = {".tex": "latex", ".csv": "csv"}
    form = arguments.format or suffixes.get(output and output.suffix.lower(), "text")
    equations = load(arguments.field).equations(time_unit=arguments.time_unit)
    if form == "csv":
        table = equations.table
        labels = [(name, table[name].map(tables.escaped)) for name in ("column", "term")]
        tables.write_csv([*labels, *((n, table[n]) for n in ("coefficient", "std"))], output)
        return
    text = equations.latex() if form == "latex" else equations.text()
    if output is None:
        print(text)
        return
    with replacing(output) as draft:
        draft.write_text(f"{text}\n", encoding="utf-8")
