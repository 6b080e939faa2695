"""``torchvf fit``."""

import time
from argparse import Namespace

import torchvf
from torchvf.cli.arguments import FIELDS
from torchvf.cli.tables import read_data
from torchvf.data.readers.files import BINARY_SUFFIXES
from torchvf.data.writing import check_target
from torchvf.equations.reading import has_equations

DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", *BINARY_SUFFIXES)


def run(arguments: Namespace) -> None:
    output = arguments.output
    check_target(output, arguments.data + (arguments.validation or []))
    if output.suffix.lower() in DATA_SUFFIXES:
        raise ValueError(f"{output} is named like data; save the field as NAME.safetensors")
    data, _ = read_data(arguments.data, arguments)
    validation = arguments.validation and read_data(arguments.validation, arguments)[0]
    summary = f"Read {data.summary()}."
    if arguments.delays is not None or arguments.lag:
        data = data.embed(None if arguments.delays == "auto" else arguments.delays, arguments.lag)
    start = time.perf_counter()
    field = getattr(torchvf, FIELDS[arguments.field])(seed=arguments.seed)
    field.fit(data, validation=validation)
    seconds = time.perf_counter() - start
    field.save(output)
    print(summary)
    if embedding := data.layout.embedding:
        print(f"The state has {embedding.delays} delays, {embedding.lag:.6g} apart.")
    print(f"\n{field.report}")
    if has_equations(field):
        print(f"\n{field.equations()}")
    print(f"\nFitted in {seconds:.1f} s and saved to {output}.")
