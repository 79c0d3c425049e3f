"""`plan`: whether a run will fit, and how."""

import math
from dataclasses import replace
from typing import Any

import torch

from isotrain.checkpoints.room import most_checkpoints
from isotrain.commands.job import Job, OwnTask, checked, logging_for, open_job
from isotrain.commands.plan_report import PlanReport
from isotrain.commands.reference import reference_job
from isotrain.commands.starting import check_offload_folder, this_machine
from isotrain.config.sections import Parallel, Precision, TaskConfig
from isotrain.engine import hardware
from isotrain.engine.plan import MemoryChoice, Tier
from isotrain.errors import UserError
from isotrain.parallel.gpus import gpu_is_usable, local_device, warn_of_unusable_gpu
from isotrain.parallel.layout import check_layout
from isotrain.parallel.world import World
from isotrain.planner.cards import Card, card_named
from isotrain.planner.estimates import Estimate, Forecast, Machine
from isotrain.planner.layouts import RUNNERS_UP, Candidate, Search, search_layouts
from isotrain.planner.search import Planner
from isotrain.terminal import working

_GPUS_PER_HOST = 8


def plan(
    original: TaskConfig, processes: int = 1, per_host: int | None = None, task: OwnTask = None, gpu: str | None = None
) -> PlanReport:
    """For a GPU that isn't here, or for more processes than there is room for here, only `memory.cap` is a limit.

    With a `gpu`, it searches the settings of `parallel` that the config doesn't give.
    """
    config, card = checked(original), None if gpu is None else card_named(gpu)
    if card is not None and config.runtime.device == "cpu":
        raise UserError("--gpu: the config has runtime.device=cpu; leave one of the two out")
    gpu_is_elsewhere = card is not None or (config.runtime.device == "cuda" and not gpu_is_usable())
    device = torch.device("cuda") if gpu_is_elsewhere else local_device(config.runtime)
    per_host = per_host or (processes if device.type == "cpu" else _gpus_per_host(processes))
    check_layout(config.parallel, processes, per_host)
    if gpu_is_elsewhere and card is None and config.memory.cap is None:
        raise UserError(
            "memory.cap: there is no GPU here to ask, so give each one's memory, such as memory.cap=80GiB, "
            "or name the card, as in --gpu h100"
        )
    asked = config.train.precision
    if gpu_is_elsewhere and asked == "auto":
        asked = "bf16" if card is None else card.precision
    precision = hardware.choose_precision(asked, device)
    if gpu_is_elsewhere:
        config = config.replace(runtime=config.runtime.replace(device="cpu"))  # nothing is computed

    with logging_for(config.task):
        warn_of_unusable_gpu(config.runtime)
        job = open_job(original, World(), task, config)
        machine = Machine("cuda" if device.type == "cuda" else "cpu", processes, per_host, card=card)
        if card is not None and config.memory.cap is None:
            machine = replace(machine, free_bytes=card.memory_bytes)
        elif config.memory.cap is None or (processes == 1 and not gpu_is_elsewhere):
            machine = this_machine(device, processes, per_host, running=1)

        def make_planner(config: TaskConfig, most_tokens: float = math.inf) -> Planner:
            return Planner(
                job.task,
                config,
                job.data,
                machine,
                precision,
                job.is_builtin,
                always_traces=True,
                most_tokens=most_tokens,
            )

        with working("Forecasting memory"):
            if card is None:
                planner = make_planner(job.config)
                search = Search(planner, planner.forecast())
            else:
                search = search_layouts(job.config, _given_settings(original.parallel), processes, make_planner)
        planner, forecast = search.planner, search.forecast
        job.check_keys_are_read()
        refusal = None if forecast.fits else planner.refusal(forecast)
        if refusal is None and (other := reference_job(replace(job, config=planner.config))) is not None:
            refusal = _reference_refusal(other, machine, precision)
        if refusal is None and not gpu_is_elsewhere:
            try:
                check_offload_folder(config.memory, forecast.estimate, per_host, device)
            except UserError as error:
                refusal = error
        facts = {"fits": refusal is None, **_facts(planner, forecast)}
        return PlanReport(facts if card is None else facts | _search_facts(search, card), refusal)


def _gpus_per_host(processes: int) -> int:
    return processes if processes < _GPUS_PER_HOST else math.gcd(processes, _GPUS_PER_HOST)


def _given_settings(parallel: Parallel) -> set[str]:
    changed = {key for key, value in parallel if value != Parallel.model_fields[key].default}
    return changed | parallel.model_fields_set


def _reference_refusal(job: Job, machine: Machine, precision: Precision) -> UserError | None:
    """A reference that is another model runs before the first step, by itself."""
    planner = Planner(job.task, job.config, job.data, machine, precision, job.is_builtin, always_traces=True)
    forecast = planner.forecast()
    return None if forecast.fits else UserError(f"{planner.refusal(forecast)} These figures are the reference model's.")


def _describe(estimate: Estimate) -> dict[str, Any]:
    return {"peak_bytes": estimate.peak_bytes, "choice": estimate.choice._asdict(), "description": str(estimate)}


def _facts(planner: Planner, forecast: Forecast) -> dict[str, Any]:
    estimate = forecast.estimate
    return {
        **_describe(estimate),
        "limit_bytes": None if math.isinf(forecast.limit_bytes) else int(forecast.limit_bytes),
        "breakdown": estimate.breakdown._asdict(),
        "traced": forecast.traced,
        "layout": f"{planner.layout} on {planner.machine.device_type} in {planner.precision}",
        "parameters": planner.skeleton.parameter_count,
        "trainable_parameters": planner.skeleton.trained_count,
        "model_state_bytes": sum(unit.weights + unit.gradients + unit.optimizer for unit in planner.memory.units),
        "offloaded_bytes": estimate.offloaded_bytes,
        "host_bytes": planner.memory.host_bytes(estimate.choice),
        "disk": _disk_bytes(planner, estimate),
        "alternatives": [
            _describe(each)
            | {"relative_step_time": each.step_seconds / (estimate.step_seconds or 1), "fits": planner.fits(each)}
            for each in map(planner.estimate, _alternatives(planner))
        ],
    }


def _layout_settings(parallel: Parallel) -> dict[str, Any]:
    """The stage, and whatever else isn't at its default."""
    return {"zero": parallel.zero} | parallel.model_dump(exclude_defaults=True, exclude={"timeout"})


def _search_facts(search: Search, card: Card) -> dict[str, Any]:
    planner, forecast, others, layout_count = search
    data, processes = planner.data, planner.machine.processes
    step_tokens = planner.meter.shares(planner.fastest_choice().micro_batch_tokens, data_ranks=1, sequence=1).tokens
    seconds = data.steps * forecast.estimate.step_seconds

    def describe(candidate: Candidate) -> dict[str, Any]:
        speed = step_tokens / candidate.estimate.step_seconds if candidate.fits else None
        settings = _layout_settings(candidate.parallel)
        return _describe(candidate.estimate) | {
            "parallel": settings,
            "fits": candidate.fits,
            "tokens_per_second": speed,
        }

    # The runners-up, and what one would try first.
    fitting = [each for each in others if each.fits][:RUNNERS_UP]
    usual = [each for each in others if _layout_settings(each.parallel).keys() == {"zero"}]
    return {
        "gpu": card.name,
        "config": {"parallel": _layout_settings(planner.config.parallel)} if processes > 1 else {},
        "estimates": {
            "tokens_per_second": step_tokens / forecast.estimate.step_seconds,
            "step_seconds": forecast.estimate.step_seconds,
            "steps": data.steps,
            "seconds": seconds,
            "gpu_hours": processes * seconds / 3600,
        },
        "layouts_searched": layout_count,
        "layouts": [describe(each) for each in others if any(each is shown for shown in [*fitting, *usual])],
    }


def _disk_bytes(planner: Planner, estimate: Estimate) -> dict[str, int]:
    settings, processes = planner.config.checkpoint, planner.machine.processes
    validates = planner.data.validation is not None
    models = 2 if validates else 1  # a better model is written beside the old one
    checkpoints = min(most_checkpoints(planner.config, validates), planner.data.steps) if settings.enabled else 0
    return {
        "offload": processes * estimate.offloaded_bytes if estimate.choice.offload == "disk" else 0,
        "cache": planner.cache_bytes,
        "checkpoints": checkpoints * planner.whole_checkpoint_bytes,
        "model": models * planner.skeleton.exported_bytes + planner.skeleton.scratch_bytes,
    }


def _alternatives(planner: Planner) -> list[MemoryChoice]:
    """From the fastest to the smallest, giving up one thing after another."""
    tokens, blocks, units = planner.fastest_choice().micro_batch_tokens, planner.blocks, planner.units
    tier: Tier = "disk" if planner.machine.device_type == "cpu" else "cpu"
    choices = [
        MemoryChoice(tokens, 0, "none", 0),
        MemoryChoice(tokens, blocks, "none", 0),
        MemoryChoice(tokens, blocks, tier, units),
        MemoryChoice(tokens, blocks, tier, 2 * units),
        MemoryChoice(planner.smallest().choice.micro_batch_tokens, blocks, tier, 2 * units),
    ]
    return list(dict.fromkeys(choices))
