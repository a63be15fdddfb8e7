"""Lightning's loggers, set up so that a run neither leaks a secret to one nor depends on one."""

import contextlib
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from lightning.fabric.loggers import CSVLogger, Logger, TensorBoardLogger

from litlora.errors import OptionError
from litlora.options.parsing import flat_settings
from litlora.options.run import FinetuneOptions
from litlora.parallel.launch import Report
from litlora.resume.state import Row
from litlora.train.writer import cannot_write

_PROJECT = "litlora"


def require_logger(options: FinetuneOptions) -> None:
    """What would otherwise fail only once the weights have loaded."""
    name = options.logger_name
    if name != "csv" and find_spec(name) is None:
        raise OptionError(f"logger_name {name} needs that package. Install it with `pip install 'litlora[{name}]'`.")
    if name == "wandb" and os.environ.get("WANDB_MODE") not in ("offline", "dryrun", "disabled"):
        import wandb

        if wandb.run is None and not wandb.login(prompt=False, verify=False):
            raise OptionError("wandb has no key. Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline.")
    if name == "mlflow" and os.environ.get("MLFLOW_TRACKING_URI"):
        import mlflow

        try:
            mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"]).search_experiments(max_results=1)
        except Exception as error:  # Its text may quote the address, with a password in it.
            raise OptionError(
                f"MLFLOW_TRACKING_URI failed ({type(error).__name__}). Mend it, or unset it for a local store."
            ) from None


class RunLogger:
    """If the chosen logger fails, the CSV logger takes over with every row so far."""

    def __init__(self, options: FinetuneOptions, out_dir: Path, report: Report) -> None:
        self._options, self._folder, self._report = options, out_dir / "logs", report
        self._name, self._logged = options.logger_name, 0
        self._logger: Logger | None = None
        self._owns_wandb_run = False

    def catch_up(self, history: Sequence[Row]) -> None:
        try:
            self._logger = self._logger or self._open()
            for row in history[self._logged :]:
                self._logger.log_metrics({**row}, step=int(row["step"]))
            self._logger.save()
            self._logged = len(history)
        except Exception as error:  # Each library has errors of its own.
            if self._name == "csv":
                raise cannot_write(self._folder, error) if isinstance(error, OSError) else error from None
            self._report(f"{self._name} failed with {type(error).__name__}, so the run logs to {self._folder / 'csv'}.")
            self.close(succeeded=False)
            self._name, self._logger, self._logged = "csv", None, 0
            self.catch_up(history)

    def close(self, succeeded: bool) -> None:
        with contextlib.suppress(Exception):  # Rows are written as they come, so this has been reported already.
            if self._logger is not None:
                self._logger.finalize("success" if succeeded else "failed")
            if self._owns_wandb_run:  # Lightning leaves this to the process's exit, which a rank or a notebook lacks.
                self._owns_wandb_run = False
                sys.modules["wandb"].finish(exit_code=int(not succeeded))

    def _open(self) -> Logger:
        if self._name in ("csv", "tensorboard"):
            # A resumed run writes its history anew, without the updates that came after its checkpoint.
            shutil.rmtree(self._folder / self._name, ignore_errors=True)
        if self._name == "csv":
            return CSVLogger(self._folder, name="csv")
        logger = {"tensorboard": self._tensorboard, "wandb": self._wandb, "mlflow": self._mlflow}[self._name]()
        settings = flat_settings(self._options)
        del settings["data.url"]  # An address may be signed.
        logger.log_hyperparams(settings)
        return logger

    def _tensorboard(self) -> Logger:
        return TensorBoardLogger(self._folder, name="tensorboard")

    def _wandb(self) -> Logger:
        import wandb
        from lightning.pytorch.loggers import WandbLogger

        log, self._owns_wandb_run = self._options.log, wandb.run is None
        # It would also send the command line, which may hold --access_token, and the printed samples of the data.
        private = wandb.Settings(x_disable_meta=True, console="off", save_code=False)
        project = log.project or os.environ.get("WANDB_PROJECT") or _PROJECT
        return WandbLogger(log.run, self._folder, project=project, group=log.group, resume=None, settings=private)

    def _mlflow(self) -> Logger:
        from lightning.pytorch.loggers import MLFlowLogger

        log, store = self._options.log, os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self._folder}/mlflow.db"
        project = log.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
        return MLFlowLogger(project, log.run, store, synchronous=False)  # An update does not wait for a server.
