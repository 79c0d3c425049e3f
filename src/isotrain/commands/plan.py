"""`plan`: will it fit, and how. `train` and `verify` ask the same first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from isotrain.commands.data import RunData, list_data, open_task, space_evaluations
from isotrain.config import Config
from isotrain.engine import hardware
from isotrain.engine.engine import Engine
from isotrain.engine.offload import offload_folder
from isotrain.engine.planning import Hardware, Job, Option, Plan, Planner, describe_choice
from isotrain.errors import UserError
from isotrain.files import free_disk
from isotrain.memory.forecast import Choice
from isotrain.memory.spill import warn_if_in_memory
from isotrain.memory.usage import free_host_bytes, resident_bytes
from isotrain.parallel.gpus import gpu_is_usable
from isotrain.parallel.layout import check_layout, describe_layout
from isotrain.parallel.world import World, own_device, warn_of_unusable_gpu
from isotrain.run.logs import logging_session
from isotrain.task import Task
from isotrain.terminal import log, working

_GPUS_PER_HOST = 8


def _this_machine(device: torch.device, processes: int, per_host: int, running: int) -> Hardware:
    """`running` of the host's processes have started, and hold about as much as this one."""
    host = (free_host_bytes(running) + resident_bytes()) * running / per_host
    if device.type == "cpu":
        return Hardware("cpu", processes, per_host, host)
    free, total = torch.cuda.mem_get_info(device)
    # The forecast counts this process's context, which it has by now.
    return Hardware("cuda", processes, per_host, min(total, free + torch.cuda.memory_reserved(device) + 2**29), host)


def settle_memory(task: Task, config: Config, data: RunData, world: World, earlier: Choice | None = None) -> Plan:
    """Write what `auto` chooses into the config, or refuse the run. Rank 0 decides for all."""
    device = own_device(config)
    config.train.precision = world.on_main(lambda: hardware.choose_precision(config, device))
    if device.type == "cuda":
        hardware.configure_cudnn(attention=False)  # for the frozen encoders, which run next
    machines = world.gather(_this_machine(device, world.size, world.local_size, world.local_size))

    @working("Forecasting memory")
    def decide() -> Plan:
        job = Job(task, config, data.training, data.validation, data.order, data.steps)
        planner = Planner(job, min(machines, key=lambda machine: machine.free_bytes), thorough=False)
        plan = planner.plan(earlier)
        if planner.traces and not plan.traced:
            log.warning("The model's shapes depend on its values, so the forecast of its activations is a rough guess.")
        if not plan.fits and (plan.traced or config.memory.cap is not None):
            raise planner.refusal(plan)
        return plan

    (plan := world.on_main(decide)).apply(config)
    world.each(lambda: _check_offload_folder(config, plan.option, world.local_size, device))
    return plan


def _check_offload_folder(config: Config, option: Option, per_host: int, device: torch.device) -> None:
    if option.choice.offload == "cpu" == device.type:
        log.warning("memory.offload: cpu frees nothing where the CPU computes; disk does.")
    if option.choice.offload != "disk" or not option.offloaded_bytes:
        return
    folder, needed = offload_folder(config.memory).absolute(), per_host * option.offloaded_bytes
    warn_if_in_memory(folder, "memory.folder")
    if needed > (free := free_disk(folder)):
        raise UserError(
            f"memory.folder: offloading needs {needed:,} bytes in {folder}, which has {free:,} free. "
            "Make room, choose another folder, or raise memory.cap."
        )


def start_engine(
    task: Task, config: Config, data: RunData, world: World, plan: Plan, randomise_zeros: bool = False
) -> Engine:
    """Ready for its first step."""
    engine = Engine(task, config, world, randomise_zeros, plan.heap_limit)
    with working("Checking the model"):
        engine.prove()
    if plan.traced and task.max_samples != plan.max_samples:
        if config.memory.cap is not None:
            raise UserError("memory.cap: it was planned for the fast path; set runtime.fast_path=false for this model")
        engine.offload.guard.limit = None
    engine.prepare_training(data.training, data.order.planned(1), data.steps)
    return engine


@dataclass(frozen=True)
class Forecast:
    facts: dict[str, Any]
    #: Why the run can't start, if it can't.
    refusal: UserError | None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        def row(name: str, size: float) -> str:
            return f"  {name:<28}{size / 2**30:>10,.2f} GiB"

        facts = self.facts
        yield f"{facts['parameters']:,} parameters, {facts['trainable_parameters']:,} trainable; {facts['layout']}"
        yield f"\n{'The choice' if facts['fits'] else 'The smallest choice'}: {facts['description']}"
        yield from (row(name, size) for name, size in facts["breakdown"].items())
        yield row("the peak of each process", facts["peak_bytes"]) + ("" if facts["traced"] else " (a rough guess)")
        if facts["limit_bytes"] is not None:
            yield row("its limit", facts["limit_bytes"])
        if facts["host_bytes"]:
            yield row("on the host, for each", facts["host_bytes"])
        yield "\nOn disk, for all processes:"
        yield from (row(name, size) for name, size in facts["disk"].items())
        yield f"\nAlternatives:\n  {'peak, GiB':>9}  {'step time':>9}"
        for each in facts["alternatives"]:
            yield f"  {each['peak_bytes'] / 2**30:>9,.2f}  {each['relative_step_time']:>9.0%}  {each['description']}"


def plan(config: Config, processes: int = 1, per_host: int | None = None, task: Task | None = None) -> Forecast:
    """For a GPU that isn't here, or for more processes than there is room for here, only `memory.cap` is a limit."""
    config = config.model_copy(deep=True)
    elsewhere = config.runtime.device == "cuda" and not gpu_is_usable()
    device = torch.device("cuda") if elsewhere else own_device(config)
    per_host = per_host or (processes if device.type == "cpu" else math.gcd(processes, _GPUS_PER_HOST))
    check_layout(config.parallel, processes, per_host)
    if elsewhere and config.memory.cap is None:
        raise UserError("memory.cap: there is no GPU here to ask, so give each one's memory, such as memory.cap=80GiB")
    if config.train.precision == "auto":
        config.train.precision = "bf16" if elsewhere else hardware.choose_precision(config, device)
    with logging_session(config.task):
        warn_of_unusable_gpu(config)
        if elsewhere:
            config.runtime.device = "cpu"  # nothing is computed
        task = open_task(config, World(), task)
        data = list_data(task, config, World())
        space_evaluations(task, config, data)
        machine = Hardware("cuda" if device.type == "cuda" else "cpu", processes, per_host)
        if config.memory.cap is None or (processes == 1 and not elsewhere):
            machine = _this_machine(device, processes, per_host, 1)
        with working("Forecasting memory"):
            planner = Planner(Job(task, config, data.training, data.validation, data.order, data.steps), machine)
            chosen = planner.plan()
        refusal = None if chosen.fits else planner.refusal(chosen)
        if refusal is None and not elsewhere:
            try:
                _check_offload_folder(config, chosen.option, per_host, device)
            except UserError as error:
                refusal = error
        return Forecast(_facts(planner, chosen) | {"fits": refusal is None}, refusal)


def _describe(option: Option) -> dict[str, Any]:
    description = describe_choice(option.choice, option.offloaded_bytes)
    return {"peak_bytes": option.peak_bytes, "choice": option.choice._asdict(), "description": description}


def _facts(planner: Planner, plan: Plan) -> dict[str, Any]:
    job, machine, sketch, option = planner.job, planner.machine, planner.sketch, plan.option
    config, validates = job.config, job.validation is not None
    layout = describe_layout(config.parallel, machine.processes, machine.per_host)
    checkpoints = config.checkpoint.enabled * min(job.steps, config.checkpoint.keep + validates + 1)
    return {
        "fits": plan.fits,
        **_describe(option),
        "limit_bytes": None if math.isinf(plan.limit_bytes) else int(plan.limit_bytes),
        "breakdown": option.breakdown._asdict(),
        "traced": plan.traced,
        "layout": f"{layout} on {machine.device} in {config.train.precision}",
        "parameters": sum(p.numel() for p in sketch.parameters),
        "trainable_parameters": sum(p.numel() for p in sketch.parameters if p.requires_grad),
        "model_state_bytes": sum(unit.weights + unit.gradients + unit.optimizer for unit in sketch.units),
        "offloaded_bytes": option.offloaded_bytes,
        "host_bytes": planner.forecaster.host_bytes(option.choice),
        "disk": {
            "offload": machine.processes * option.offloaded_bytes * (option.choice.offload == "disk"),
            "cache": sum(each.cache_bytes for each in planner.needs),
            "checkpoints": checkpoints * planner.shards * planner.checkpoint_bytes,
            "model": (1 + validates + (machine.processes > 1)) * sketch.exported_bytes,
        },
        "alternatives": [
            _describe(each) | {"relative_step_time": each.seconds / (option.seconds or 1)}
            for each in _alternatives(planner)
        ],
    }


def _alternatives(planner: Planner) -> list[Option]:
    """From the fastest to the smallest, giving up one thing after another."""
    blocks, units, fastest = len(planner.sketch.blocks), len(planner.sketch.units), planner.fastest_choice()
    tier = "disk" if planner.machine.device == "cpu" else "cpu"
    steps: list[dict[str, Any]] = [{"recompute": 0, "offload": "none", "offload_parts": 0}, {"recompute": blocks}]
    steps += [{"offload": tier, "offload_parts": units}, {"offload_parts": 2 * units}]
    steps += [{"micro_batch_tokens": planner.smallest().choice.micro_batch_tokens}]
    choices = [fastest := fastest._replace(**step) for step in steps]
    return [planner.option(choice) for choice in dict.fromkeys(choices)]
