"""``torchvf train``: LightningCLI over `NeuralODE` and data from a file or a simulation."""

import logging
import sys
import warnings
from argparse import ArgumentError
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import torchvf
from torchvf.data.trajectories import Trajectories
from torchvf.neural.datamodule import TrajectoryDataModule
from torchvf.neural.mlp import MLP
from torchvf.neural.ode import NeuralODE

PACKAGE = Path(torchvf.__file__).parent
CONFIG_FOLDERS = (PACKAGE / "configs", PACKAGE.parent / "configs")  # in a wheel, in a checkout
TRAINER_DEFAULTS = {
    "accelerator": "cpu",
    "max_epochs": 20,
    "log_every_n_steps": 5,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
SystemName = Literal["van_der_pol", "lotka_volterra", "pendulum", "lorenz", "fitzhugh_nagumo"]


class Source(TrajectoryDataModule):
    """Trajectories from files, or from a simulated system.

    Args:
        path: a text table, .xlsx, .parquet, .npz, .npy, .mat or .h5 file, or a list of them.
        time: the column of times, if it has no usual name.
        trajectory: the column of labels, if it has no usual name.
        columns: those of the state; by default, all other columns of numbers.
        inputs: the columns of inputs and parameters.
        step: the time between rows, where no column holds it.
        periods: the period of each column that is an angle.
        axes: the order of trajectory, time and column in the file.
        grid: the channels and then the sites of a field in space.
        sheet: of a workbook, if several hold tables.
        variable: the samples in a .mat, .h5 or .npz file.
        dayfirst: how to read dates like 01/02/2024.
        system: a system to simulate in place of a file.
        trajectories: how many to simulate.
        samples: in each simulated trajectory.
        noise: of the simulation, as a share of the spread.
    """

    def __init__(
        self,
        path: str | list[str] | None = None,
        time: str | None = None,
        trajectory: str | list[str] | None = None,
        columns: str | list[str] | None = None,
        inputs: str | list[str] | None = None,
        step: float | None = None,
        periods: dict[str, float] | None = None,
        axes: str = "ntd",
        grid: list[int] | None = None,
        sheet: str | list[str] | None = None,
        variable: str | list[str] | None = None,
        dayfirst: bool | None = None,
        system: SystemName | None = None,
        trajectories: int = 100,
        samples: int = 100,
        noise: float = 0.05,
        **kwargs: Any,
    ) -> None:
        if path is not None:
            options = {"inputs": inputs, "step": step, "periods": periods, "axes": axes}
            more = {"grid": grid, "sheet": sheet, "variable": variable, "dayfirst": dayfirst}
            data = Trajectories.from_file(path, time, trajectory, columns, **options, **more)
        elif system is not None:
            simulated = getattr(torchvf.systems, system)()
            y, t, _ = simulated.sample(trajectories, samples, noise=noise)
            data = Trajectories(y, t, names=simulated.names)
        else:
            raise ValueError("there are no data: pass -c CONFIG, or --data.path FILE")
        super().__init__(data, None, None, **kwargs)


class _Interface(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--resume", type=str | None, help="a checkpoint to go on from")


def run(argv: list[str]) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")  # advice for large-scale training
    cli = _parse(argv)
    trainer, model, data, resume = cli.trainer, cli.model, cli.datamodule, cli.config["resume"]
    model.attach(data.field)  # so that a mistake is named once, before any process or folder exists
    if resume is not None:
        _check_checkpoint(resume, model)
    trainer.fit(model, datamodule=data, ckpt_path=resume, weights_only=True)
    tested = trainer.test(model, datamodule=data, verbose=False) if "test" in data.splits else []
    folder = Path(trainer.log_dir or ".")
    if trainer.is_global_zero and not cli.config["trainer.fast_dev_run"]:
        print(f"Trained on {data.splits['train'].summary()}.\n\n{model.field.report}\n")
        for result in tested:
            print(f"Test rollouts are off by {result['test_error']:.1%} of the columns' extents.")
        print(f"The run's files are in {folder}.")
        if isinstance(model.model.net, MLP):
            model.field.save(folder / "field.safetensors")
            print(f"Pass {folder / 'field.safetensors'} to predict, rollout or plot.")


def _parse(argv: list[str]) -> LightningCLI:
    defaults = TRAINER_DEFAULTS | {"enable_progress_bar": sys.stdout.isatty()}
    try:
        return _Interface(
            NeuralODE,
            Source,
            args=_with_shipped_configs(argv),
            run=False,
            seed_everything_default=0,
            trainer_defaults=defaults,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # it would name code to import in each checkpoint
            parser_kwargs={"prog": "torchvf train", "exit_on_error": False},
        )
    except (ArgumentError, MisconfigurationException) as error:
        raise ValueError(error) from error


def _with_shipped_configs(argv: list[str]) -> list[str]:
    """The arguments, with ``NAME`` or ``configs/NAME.yaml`` found in the package if not here."""
    shipped = {path.stem: path for folder in CONFIG_FOLDERS for path in folder.glob("*.yaml")}
    aliases = {
        alias: str(path)
        for name, path in shipped.items()
        for alias in (Path(name), Path(path.name), Path("configs", path.name))
    }
    words = [
        word for given in argv for word in given.split("=", int(given.startswith("--config=")))
    ]
    for i, word in enumerate(words[1:], 1):
        if words[i - 1] in ("-c", "--config") and not Path(word).is_file():
            if Path(word) not in aliases:
                raise FileNotFoundError(
                    f"there is no config {word}; those that ship are {', '.join(sorted(shipped))}"
                )
            words[i] = aliases[Path(word)]
    return words


def _check_checkpoint(path: str, model: NeuralODE) -> None:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no checkpoint {path}")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)["torchvf"]["latest"]
    except Exception as error:  # torch names no class for a file that is not its own
        raise ValueError(f"{path} is damaged, or is not a checkpoint of torchvf train") from error
    shapes = {name: p.shape for name, p in model.named_parameters()}
    if any(name not in saved or saved[name].shape != shape for name, shape in shapes.items()):
        raise ValueError(f"{path} holds another network; resume with the config that wrote it")
