"""The command line on several processes: `--nproc`, torchrun, and two hosts."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import isotrain
from isotrain.tasks.text.task import TextTask
from tests.parallel.test_layouts import layout
from tests.ranks import on_ranks, wait_until
from tests.running import command, configure, job_file, lines, losses, steps_done
from tests.tiny import DROPOUT, make_rows

ISOTRAIN = [sys.executable, "-m", "isotrain"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@contextmanager
def started(arguments, **options):
    process = subprocess.Popen(
        [*map(str, arguments)], stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
        process.communicate()


def workers(process):
    return sorted(psutil.Process(process.pid).children(), key=lambda worker: worker.environ()["RANK"])


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def with_fault(tmp_path, code):
    """An environment in which Python runs `code` on rank 1 as it starts."""
    (tmp_path / "fault").mkdir()
    body = "".join(f"    {line}\n" for line in code.splitlines())
    (tmp_path / "fault/sitecustomize.py").write_text(f"import os\nif os.environ.get('RANK') == '1':\n{body}")
    return os.environ | {"PYTHONPATH": str(tmp_path / "fault")}


@pytest.mark.slow
def test_signals_and_kills_then_the_same_command(tiny, tmp_path):
    """Each attempt is ended in another way, and the last one gives the unbroken run, bit for bit."""
    common = "train={steps: 70, batch_size: 3, precision: fp32}", "checkpoint.every=10", "runtime.device=cpu"
    unbroken, config = (configure(tmp_path / name, tiny("gpt2", **DROPOUT["gpt2"]), *common) for name in "ab")
    on_ranks(2, isotrain.train, unbroken)
    arguments = [*ISOTRAIN, "train", job_file(config), "--nproc", 2]
    endings = [
        (lambda process, ranks: os.killpg(process.pid, signal.SIGUSR1), 75, "Stopped after step"),
        (lambda process, ranks: ranks[1].kill(), 1, "rank 1 was killed by SIGKILL"),
        (lambda process, ranks: process.kill(), -9, "Resuming after step"),
    ]
    for end, status, message in endings:
        target = steps_done(config.output) + 12
        with started(arguments) as process:
            wait_until(lambda: steps_done(config.output) >= target or process.poll() is not None)  # noqa: B023
            end(process, ranks := workers(process))
            errors = process.communicate(timeout=60)[1]
        assert (process.returncode, errors.count(message)) == (status, 1) and "Traceback" not in errors, errors
        wait_until(lambda: gone(ranks), timeout=10)
    result = command(*arguments[3:])
    assert result.returncode == 0 and result.stderr.count("step 70/70") == result.stderr.count("trainable") == 1
    assert losses(config.output) == losses(unbroken.output)
    assert (Path(config.output) / "train.log").read_text().count("step 70/70") == 1


def test_a_failing_rank_is_reported_once_and_stops_the_others(tiny, tmp_path):
    fault = "import isotrain.data.order as order\ndraws = order.Order.draws\n"
    fault += "order.Order.draws = lambda self, step: draws(self, step) if step < 3 else {}['planted']"
    config = configure(tmp_path, tiny(), "train.steps=9", "runtime.device=cpu")
    result = command("train", job_file(config), "--nproc", 2, env=with_fault(tmp_path, fault), timeout=120)
    assert result.returncode == 1 and "Rank 1 failed" in result.stderr
    assert result.stderr.count("Traceback") == result.stderr.count("KeyError: 'planted'") == 1


def test_bad_data_exits_with_2_and_one_message(tiny, tmp_path):
    config = configure(tmp_path, tiny(), "runtime.device=cpu", rows=[{"prompt": "a"}])
    result = command("train", job_file(config), "--nproc", 2)
    assert result.returncode == 2
    assert result.stderr.startswith("error: ") and result.stderr.count("line 1, field 'completion'") == 1
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["parallel.sequence=2", "--nproc", 3],
            "parallel.sequence=1, 3 as it is, or groups of 2 with --nproc 2 or --nproc 4",
        ),
        (["parallel.sequence=2"], "groups of 2 with --nproc 2"),
        (["parallel.hybrid=4", "--nproc", 6], "parallel.hybrid=1, 2, 3, 6"),
        (["parallel.zero=4"], "expected 0, 2 or 3"),
    ],
)
def test_an_impossible_layout_names_some_that_work(arguments, message):
    result = command("train", "demo", *arguments)
    assert result.returncode == 2 and message in result.stderr


class Slow(TextTask):
    def examples(self, split):
        time.sleep(4 * (split == "train" and not isotrain.parallel.world.dist.get_rank()))
        return super().examples(split)

    def export(self, *arguments):
        time.sleep(4)
        super().export(*arguments)


def train_slowly(config):
    return isotrain.train(config, Slow(config))["status"]


def test_preparing_and_exporting_may_outlast_the_timeout(tiny, tmp_path):
    config = configure(tmp_path, tiny(), "parallel.timeout=3", "train.steps=2", "eval.every=2", validation=make_rows(2))
    assert on_ranks(2, train_slowly, config) == ["finished"] * 2


@pytest.fixture(params=["namespaces", "loopback"])
def hosts(request):
    """For each of two hosts, what to put before a command and its network interface; and the first one's address."""
    names = [f"isotrain{os.getpid()}{side}" for side in "ab"]

    if request.param == "loopback":
        yield [[], []], "lo", "127.0.0.1"
        return

    def ip(line):
        return shutil.which("ip") and subprocess.run(["ip", *line.split()], capture_output=True).returncode == 0

    made = all(ip(f"netns add {name}") for name in names)
    made = made and ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for number, name in enumerate(names, start=1):
        steps = [f"addr add 10.99.0.{number}/24 dev wire", "link set wire up", "link set lo up"]
        made = made and all(ip(f"-n {name} {step}") for step in steps)
    if made:
        yield [["ip", "netns", "exec", name] for name in names], "wire", "10.99.0.1"
    for name in names:
        ip(f"netns delete {name}")
    if not made:
        pytest.skip("needs the right to make network namespaces")


@pytest.mark.slow
def test_two_hosts_that_share_no_disk_give_the_run_of_one_process(hosts, tiny, tmp_path):
    """Hybrid sharding, sequence groups, a stop and a resume. Relative paths give each host a disk of its own."""
    prefixes, interface, address = hosts
    common = "train={steps: 40, batch_size: 3, precision: fp32}", "runtime.device=cpu", "eval.every=20"
    alone = configure(tmp_path, tiny("gpt2", **DROPOUT["gpt2"]), *common, validation=make_rows(3, seed=1))
    isotrain.train(alone)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def host(number):
        (folder := tmp_path / f"host{number}").mkdir(exist_ok=True)
        launcher = [
            "--nnodes=2",
            "--nproc-per-node=2",
            f"--node-rank={number}",
            f"--master-addr={address}",
            f"--master-port={port}",
        ]
        job = ["-m", "isotrain", "train", job_file(alone), "output=run", layout(3, 2, True)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": interface, "ISOTRAIN_CACHE": "cache"}
        return started([*prefixes[number], *TORCHRUN, *launcher, *job], cwd=folder, env=environment)

    run = tmp_path / "host0/run"
    with host(0) as first, host(1) as second:
        wait_until(lambda: steps_done(run) >= 3 or first.poll() is not None, timeout=300)
        workers(second)[1].terminate()
        errors = "".join(process.communicate(timeout=120)[1] for process in (first, second))
    assert errors.count("Stopped after step") == 1, errors
    with host(0) as first, host(1) as second:
        errors = [process.communicate(timeout=300)[1] for process in (first, second)]
    assert first.returncode == second.returncode == 0, errors
    assert (
        "Resuming after" in errors[0]
        and "4 processes at stage 3 in 2 replicas" in errors[0]
        and "step" not in errors[1]
    )
    assert losses(run) == pytest.approx(losses(alone.output), abs=1e-4)
    assert lines(run, "val_loss") == [pytest.approx(line, rel=1e-4) for line in lines(alone.output, "val_loss")]
    # The second host was sent the cache: building it there would have left a lock.
    assert len(list(tmp_path.glob("host1/cache/*/examples.arrow"))) == 2 and not list(
        tmp_path.glob("host1/cache/*.lock")
    )
    assert not (tmp_path / "host1/run").exists()


def test_torchruns_own_restart_resumes(tiny, tmp_path):
    fault = "import isotrain.data.order as order\ndraws = order.Order.draws\n"
    fault += "first = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
    fault += "order.Order.draws = lambda self, step: os._exit(9) if first and step == 8 else draws(self, step)"
    common = "train.steps=10", "checkpoint.every=2", "runtime.device=cpu"
    unbroken, config = (configure(tmp_path / name, tiny(), *common) for name in "ab")
    on_ranks(2, isotrain.train, unbroken)
    launcher = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    environment = with_fault(tmp_path, fault) | {"GLOO_SOCKET_IFNAME": "lo"}
    with started([*launcher, "-m", "isotrain", "train", job_file(config)], env=environment) as process:
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and "Resuming after step" in errors, errors
    assert losses(config.output) == losses(unbroken.output)
