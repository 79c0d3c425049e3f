import pytest

from isotrain.memory import usage


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/slurm/job_7/step_0\n", {"slurm/job_7/memory.max": 5000, "slurm/job_7/step_0/memory.max": "max"}),
        ("0::/\n", {"memory.max": 5000}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n",
            {"memory/slurm/job_7/memory.limit_in_bytes": 5000, "memory/memory.limit_in_bytes": 2**63 - 4096},
        ),
    ],
    ids=["Slurm", "a container", "Slurm with cgroup v1"],
)
def test_the_jobs_own_limit_counts(own, limits, tmp_path, monkeypatch):
    for name, limit in {"own": own, "other/memory.max": 10, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(limit))
    monkeypatch.setattr(usage, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(usage, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(usage, "resident_bytes", lambda: 100)
    assert (usage.free_host_bytes(), usage.free_host_bytes(processes=2)) == (4900, 2400)
