"""A real etcd, kube-apiserver and controller manager on loopback. There is no scheduler and no kubelet."""

import http.client
import itertools
import json
import secrets
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.cluster import crds
from workbench.processes import free_port
from workbench.stack import LOOPBACK

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
CRDS_PATH = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
# Without the node and pod collectors, which would delete pods whose node is made up.
_CONTROLLERS = (
    "deployment,replicaset,garbagecollector,namespace,serviceaccount,disruption,clusterrole-aggregation"
)
_START_SECONDS = 180


class ApiRefusal(Exception):
    pass


class ControlPlane:
    def __init__(self, folder, processes):
        self.folder = folder
        self.port = free_port()
        self.url = f"https://{LOOPBACK}:{self.port}"
        self.certificate = folder / "certs" / "apiserver.crt"  # with the authority that signed it
        self.key = folder / "certs" / "apiserver.key"
        self._processes = processes
        self._etcd_url = f"http://{LOOPBACK}:{free_port()}"
        self._admin_token = secrets.token_hex(16)
        self._numbers = itertools.count(1)
        # A child dies with the thread that started it, so one lasting thread starts them all.
        self._launcher = ThreadPoolExecutor(1)
        self.kubeconfig = self.write_kubeconfig({"token": self._admin_token})

    def start(self):
        self._write_credentials()
        self._start_etcd()
        self.start_api_server()
        self.install_crds(*crds.definitions())
        self._start_controller_manager()

    def kubectl(self, *args, input=None):
        command = ["kubectl", f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'cache'}"]
        done = subprocess.run(
            [*command, *map(str, args)], input=input or "", capture_output=True, text=True, timeout=120
        )
        if done.returncode:
            raise ApiRefusal(f"kubectl {' '.join(map(str, args))}: {done.stderr}")
        return done.stdout

    def api(self, method, path, body=None):
        """One call as the administrator, far quicker than kubectl. PATCH is a merge patch."""
        status, reply = self._call(method, path, body)
        if status >= 300:
            raise ApiRefusal(f"{method} {path}: {status} {reply.decode()}")
        return json.loads(reply)

    def new_namespace(self):
        name = f"test-{next(self._numbers)}"
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        # Pods are refused until it exists. The controller manager may get there first.
        self._call("POST", f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})
        return name

    def token_for(self, namespace, service_account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        return self.api("POST", path, {"spec": {}})["status"]["token"]

    def kubeconfig_for(self, namespace, service_account):
        """The ServiceAccount must exist."""
        return self.write_kubeconfig({"token": self.token_for(namespace, service_account)}, namespace)

    def write_kubeconfig(self, user, namespace="default", url=None):
        server = {"server": url or self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": user}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}
            ],
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def install_crds(self, *names):
        known = crds.definitions()
        for name in names:
            self.api("POST", CRDS_PATH, known[name])
        for spec in (known[name]["spec"] for name in names):
            self._wait_for(f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}")

    def remove_crds(self, *names):
        for name in names:
            self.api("DELETE", f"{CRDS_PATH}/{name}")
        for name in names:
            self._wait_for(f"{CRDS_PATH}/{name}", 404)

    def restart_api_server(self):
        self.stop_api_server()
        self.start_api_server()

    def stop_api_server(self):
        # Killed, because a graceful shutdown waits a minute for open watches.
        server = self._processes.running.pop("kube-apiserver")
        server.kill()
        server.wait()

    def start_api_server(self):
        self._launch(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={self.port}",
            f"--cert-dir={self.certificate.parent}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            f"--service-account-key-file={self.folder / 'accounts.key'}",
            f"--service-account-signing-key-file={self.folder / 'accounts.key'}",
            f"--service-account-issuer={self.url}",
            "--authorization-mode=RBAC",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
        )
        self._wait_for("/readyz")

    def _start_etcd(self):
        peer = f"http://{LOOPBACK}:{free_port()}"
        self._launch(
            "etcd",
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
            "--log-level=error",
        )

    def _start_controller_manager(self):
        self._launch(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={_CONTROLLERS}",
            "--leader-elect=false",
            "--secure-port=0",
        )
        self._wait_for("/api/v1/namespaces/default/serviceaccounts/default")

    def _write_credentials(self):
        (self.folder / "tokens.csv").write_text(f"{self._admin_token},admin,admin,system:masters\n")
        pem = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (self.folder / "accounts.key").write_bytes(pem)

    def _launch(self, program, *flags):
        self._launcher.submit(self._processes.start, program, [program, *flags]).result()

    def _wait_for(self, path, status=200):
        def answers():
            try:
                return self._call("GET", path)[0] == status
            except (OSError, http.client.HTTPException):
                return False

        self._processes.wait_until(answers, f"{path} (see {self.folder / 'output'})", _START_SECONDS)

    def _call(self, method, path, body=None):
        context = ssl.create_default_context(cafile=self.certificate)
        connection = http.client.HTTPSConnection(LOOPBACK, self.port, timeout=60, context=context)
        headers = {
            "Authorization": f"Bearer {self._admin_token}",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        try:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()
