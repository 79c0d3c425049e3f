"""What `train` and `verify` do between having a job and its first step: choose a plan, and start the engine."""

from dataclasses import replace
from pathlib import Path

import torch

from isotrain.checkpoints.format import Checkpoint
from isotrain.checkpoints.resume import locate
from isotrain.commands.job import Job
from isotrain.config.sections import Memory
from isotrain.engine import hardware
from isotrain.engine.engine import Engine
from isotrain.engine.offload import offload_folder
from isotrain.engine.plan import MemoryChoice
from isotrain.errors import UserError, brief
from isotrain.files import free_disk
from isotrain.memory.spill import warn_if_in_memory
from isotrain.memory.usage import GPU_CONTEXT_BYTES, free_host_bytes, resident_bytes
from isotrain.parallel.gpus import local_device
from isotrain.parallel.world import World
from isotrain.planner.estimates import Estimate, Forecast, Machine
from isotrain.planner.search import Planner, unchecked_forecast
from isotrain.terminal import log, working


def this_machine(device: torch.device, processes: int, per_host: int, running: int) -> Machine:
    """`running` of the host's processes have started, and each holds about as much as this one."""
    host = (free_host_bytes(running) + resident_bytes()) * running / per_host
    if device.type == "cpu":
        return Machine("cpu", processes, per_host, host)
    free, total = torch.cuda.mem_get_info(device)
    # The forecast counts this process's context, which it has by now.
    return Machine(
        "cuda", processes, per_host, min(total, free + torch.cuda.memory_reserved(device) + GPU_CONTEXT_BYTES), host
    )


def find_origin(job: Job, world: World) -> Checkpoint | None:
    """The checkpoint of `model.start_from`. The task sees its notes, so as to build a model that its weights fit."""
    name = job.config.model.start_from
    if name is None:
        return None
    origin = locate(Path(name), world=world)
    job.task.resume_notes(origin.state["task"] or {})
    return origin


def choose_plan(job: Job, world: World, earlier: MemoryChoice | None = None) -> Forecast:
    """Decide every `auto`, or refuse a run that can't fit. Rank 0 decides for all."""
    config, device = job.config, local_device(job.config.runtime)
    if device.type == "cuda":
        hardware.configure_cudnn(attention=False)  # for the frozen encoders, which run next
    machines = world.gather(this_machine(device, world.size, world.local_size, world.local_size))

    @working("Forecasting memory")
    def decide() -> Forecast:
        tightest = min(machines, key=lambda machine: machine.free_bytes)
        precision = hardware.choose_precision(config.train.precision, device)
        try:
            planner = Planner(job.task, config, job.data, tightest, precision, job.is_builtin, always_traces=False)
            forecast = planner.forecast(earlier)
        except UserError:
            raise
        except Exception as error:  # if the model itself is at fault, building it will say so
            log.debug("The forecast has failed:", exc_info=True)
            log.warning(f"The memory forecast has failed ({brief(error)}), so it isn't known whether the run fits.")
            return unchecked_forecast(job.task, config, job.data, tightest)
        if planner.traces and not forecast.traced:
            log.warning("The model's shapes depend on its values, so the forecast of its activations is a rough guess.")
        if not forecast.fits and (forecast.traced or config.memory.cap is not None):
            raise planner.refusal(forecast)
        return forecast

    forecast = world.on_main(decide)
    job.task.hub_commits.update(world.on_main(lambda: job.task.hub_commits))  # building may have named more models
    world.each(lambda: check_offload_folder(config.memory, forecast.estimate, world.local_size, device))
    if forecast.plan.compile and not _every_rank_can_compile(device, world):
        return replace(forecast, plan=replace(forecast.plan, compile=False))
    return forecast


def _every_rank_can_compile(device: torch.device, world: World) -> bool:
    problems = [problem for problem in world.gather(hardware.compiler_problem(device)) if problem is not None]
    if problems:
        log.warning(f"Training without compilation: torch.compile doesn't work here ({problems[0]})")
    return not problems


def check_offload_folder(settings: Memory, estimate: Estimate, per_host: int, device: torch.device) -> None:
    if estimate.choice.offload == "cpu" and device.type == "cpu":
        log.warning("memory.offload: cpu frees no memory when training on a CPU; use memory.offload=disk.")
    if estimate.choice.offload != "disk" or not estimate.offloaded_bytes:
        return
    folder = offload_folder(settings).absolute()
    warn_if_in_memory(folder, "memory.folder")
    needed, free = per_host * estimate.offloaded_bytes, free_disk(folder)
    if needed > free:
        raise UserError(
            f"memory.folder: offloading needs {needed:,} bytes in {folder}, which has {free:,} free. "
            "Make room, choose another folder, or raise memory.cap."
        )


def start_engine(job: Job, forecast: Forecast, world: World, randomise_zeros: bool = False) -> Engine:
    """Ready for its first step."""
    engine = Engine(job.task, job.config, forecast.plan, world, randomise_zeros)
    job.check_keys_are_read()
    engine.start_training()
    if forecast.traced and job.task.samples_per_pass(engine.model) != forecast.samples_per_pass:
        if job.config.memory.cap is not None:
            raise UserError(
                "memory.cap: the memory forecast assumed the fast path (padding-free packing), which this model "
                "can't use; set runtime.fast_path=false"
            )
        engine.stop_trimming_heap()
    return engine
