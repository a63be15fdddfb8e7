"""Starting a job's ranks, and starting them again from the last checkpoint if they run out of memory."""

from dataclasses import replace

from litlora.errors import OptionError, TrainingError
from litlora.parallel.devices import release_memory
from litlora.parallel.launch import Report, launch
from litlora.resume.state import newest_state
from litlora.train.diagnosis import BadNumbers
from litlora.train.job import Job
from litlora.train.out_of_memory import OutOfMemory
from litlora.train.result import Result
from litlora.train.run import run

_RESTARTS = 3


def run_to_the_end(job: Job, report: Report) -> Result:
    if job.foregone is not None and not job.devices.launcher:
        return job.foregone_result()
    try:
        return _attempt(job, report) if job.devices.launcher else _attempt_ever_tighter(job, report)
    except TrainingError as error:
        if not isinstance(error, BadNumbers) and (state := newest_state(job.out_dir)[0]):
            gap = "\n\n" if "\n" in str(error) else " "
            error.args = (f"{error}{gap}To continue from {state.folder}, run it again with --resume true.",)
        raise


def _attempt_ever_tighter(job: Job, report: Report) -> Result:
    failure = None
    while True:
        try:
            return _attempt(job, report)
        except OptionError:
            if failure is None:
                raise
            raise failure from None  # No tighter plan exists, and the user asked for none.
        except OutOfMemory as error:
            if job.restarts == _RESTARTS:
                raise
            failure = OutOfMemory(*error.args)  # Without the traceback, which holds the model.
        job = replace(job, state=newest_state(job.out_dir)[0], restarts=job.restarts + 1)
        start = job.state.folder if job.state else "the first step"
        report(f"{str(failure).partition('.')[0]}, so the run starts again from {start} with a tighter plan.")


def _attempt(job: Job, report: Report) -> Result:
    if job.devices.count > 1 and not job.devices.launcher:
        release_memory()
        return launch(run, job, job.devices.count, job.devices.type, report)
    try:
        return run(job, report)
    finally:
        release_memory()
