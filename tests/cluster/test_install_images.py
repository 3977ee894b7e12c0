"""The Dockerfile's install steps, run in a scratch folder because there is no container engine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import dockerfile
from tests.cluster.dockerfile import ROOT
from tests.cluster.installation import get
from workbench import stack
from workbench.processes import Processes, free_port

PREFIX = "/opt/tokenway"


def run(command, folder, **variables):
    done = subprocess.run(
        command, shell=True, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def copy_context(target, folder):
    allowed = (ROOT / ".dockerignore").read_text().split()
    for *sources, destination in map(str.split, dockerfile.values(target, "COPY")):
        for source in sources:
            assert f"!{source}" in allowed
            if (ROOT / source).is_dir():
                shutil.copytree(
                    ROOT / source, folder / destination, ignore=shutil.ignore_patterns("__pycache__")
                )
            else:
                shutil.copy(ROOT / source, folder / destination)


def test_the_picker_image_serves_without_torch(tmp_path, monkeypatch):
    source, prefix = tmp_path / "src", tmp_path / "installed"
    source.mkdir()
    copy_context("build-picker", source)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command in dockerfile.values("build-picker", "RUN"):
        run(command.replace(PREFIX, str(prefix)), source, PATH=path, PIP_COMPILE="0")  # only to save time
    shutil.rmtree(source)  # the final stage has only the environment

    programs = prefix / "bin"
    assert "torch" not in run(f"{programs}/pip list", tmp_path)
    run(f"{programs}/python -c 'import workbench.envoy_drain'", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(programs))
    pod, metrics = free_port(), free_port()
    ports = [f"--grpc-port={free_port()}", f"--grpc-health-port={free_port()}", f"--metrics-port={metrics}"]
    with Processes() as processes:
        processes.start("pod", ["tokenway", "backend", "--simulated", f"--port={pod}"])
        processes.start("picker", [*dockerfile.entrypoint("picker"), f"--endpoints=127.0.0.1:{pod}", *ports])
        processes.wait_until(lambda: is_ok(pod, "/health") and is_ok(metrics, "/readyz"), "the image", 120)


def test_the_backend_image_asks_for_what_is_installed_here(tmp_path):
    """Installing torch again would take gigabytes, so pip only resolves the steps."""
    copy_context("build-backend", tmp_path)
    for command in dockerfile.values("build-backend", "RUN")[len(dockerfile.values("build-picker", "RUN")) :]:
        dry_run = command.replace(f"{PREFIX}/bin/pip install", f"{sys.executable} -m pip install --dry-run")
        report = json.loads(run(f"{dry_run} --quiet --report -", tmp_path))
        assert {each["metadata"]["name"] for each in report["install"]} <= {"tokenway"}


@pytest.mark.parametrize("target", ["picker", "backend"])
def test_an_image_is_not_root_and_listens_everywhere(target):
    assert dockerfile.values(target, "USER") == ["10001:10001"]
    assert dockerfile.values(target, "COPY") == [f"--from=build-{target} {PREFIX} {PREFIX}"]
    variables = dockerfile.environment(target)
    assert variables["TOKENWAY_HOST"] == "0.0.0.0"
    assert variables["PATH"].startswith(f"{PREFIX}/bin:")
    assert f"--target {target} --tag tokenway-{target}:" in run("make --dry-run images", ROOT, MAKEFLAGS="")


def is_ok(port, path):
    try:
        return get(stack.LOOPBACK, port, path)[0] == 200
    except OSError:
        return False
