import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from isotrain import recipes
from tests.running import configure, job_file, losses

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_installed_without_extras_from_a_wheel_and_from_git(tiny, tmp_path):
    def run(*command, status=0):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "clean")
    pip, isotrain = (tmp_path / "clean/bin" / name for name in ("pip", "isotrain"))
    run(pip, "install", "--constraint", ROOT / "constraints.txt", "torch")
    job = job_file(configure(tmp_path, tiny()))
    for source in (next(tmp_path.glob("*.whl")), f"git+{ROOT.as_uri()}"):
        run(pip, "install", "--constraint", ROOT / "constraints.txt", source)
        assert any(tmp_path.glob("clean/lib/*/site-packages/isotrain/py.typed"))
        assert [line.split()[0] for line in run(isotrain, "init").splitlines()] == list(recipes.available())
        run(isotrain, "train", job)
        assert len(losses(tmp_path / "run")) == 1 and (tmp_path / "run/report.html").is_file()
        shutil.rmtree(tmp_path / "run")
        for extra, arguments in [("speech", ["asr"]), ("video", ["shapes"]), ("wandb", [job, "trackers.wandb=true"])]:
            assert f"pip install 'isotrain[{extra}]'" in run(isotrain, "train", *arguments, status=2)
        run(pip, "uninstall", "--yes", "isotrain")
