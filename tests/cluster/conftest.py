import shutil

import pytest

from tests.cluster.api_proxy import ApiProxy
from tests.cluster.control_plane import PROGRAMS, ControlPlane
from tests.cluster.tenant import Tenant
from workbench.processes import Processes


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.fail(f"not on PATH: {', '.join(missing)}; make test-cluster fetches them", pytrace=False)
    folder = tmp_path_factory.mktemp("control-plane")
    with (folder / "output").open("ab") as output, Processes(output) as processes:
        control_plane = ControlPlane(folder, processes)
        control_plane.start()
        yield control_plane
        processes.stop(grace_seconds=0)


@pytest.fixture
async def tenant(cluster, monkeypatch):
    tenant = Tenant(cluster, monkeypatch)
    yield tenant
    await tenant.close()


@pytest.fixture
async def proxy(cluster):
    async with ApiProxy(cluster) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def _no_other_cluster(monkeypatch, tmp_path):
    """Whatever cluster the developer or the CI runner is signed in to stays out of reach."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def _refuse_skip(report):
    """A green run must mean that everything was shown on a real control plane."""
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"cluster tests may not skip: {report.longrepr}"
    return report
