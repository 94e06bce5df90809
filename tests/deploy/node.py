"""Does a node's part for the pods of a cluster, since the sandbox can have no kubelet.

It runs each pod's container in Docker as its spec says. It stands in for kube-proxy, load
balancers and DNS, going by the Services and EndpointSlices of the real control plane.
"""

import itertools
import os
import re
import secrets
import socket
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support import eventually

_EXTERNAL_NAME = "external-dns.alpha.kubernetes.io/hostname"
_SUFFIXES = {"Mi": "m", "Gi": "g"}


class Node(ExitStack):
    def __init__(self, cluster, engine, folder):
        super().__init__()
        self.cluster, self._engine, self._folder = cluster, engine, folder
        self._claims = {}
        self.pods = {}
        self._proxies = []
        cluster.add_node("node")

    def add_claim(self, name, folder, mode="ReadOnlyMany"):
        """A PersistentVolumeClaim whose volume is the folder."""
        volume = f"{self.cluster.namespace}-{name}"
        size, access = {"storage": "1Gi"}, {"accessModes": [mode]}
        source = {"capacity": size, "hostPath": {"path": str(folder)}}
        self.cluster.create("PersistentVolume", volume, spec=access | source)
        request = {"volumeName": volume, "resources": {"requests": size}}
        self.cluster.create("PersistentVolumeClaim", name, spec=access | request)
        self._claims[name] = folder

    def run_pods(self, count):
        assert set(self.cluster.placement(count).values()) == {"node"}
        for name, pod in self.cluster.list("pods").items():
            self.pods[name] = Pod(pod, self._start(pod))
        for name in self.pods:
            self._report_when_ready(name)
        for name, service in self.cluster.list("services").items():
            alone = "statefulset.kubernetes.io/pod-name" in service["spec"]["selector"]
            eventually(lambda n=name, c=1 if alone else count: len(self.endpoints(n)) == c, 60)

    def roll(self):
        """Replace each pod as the controller asks. Returns the old ones, which have exited."""
        return [self._replace_next() for _ in list(self.pods)]

    def sync_secrets(self):
        """Bring the pods' mounted Secrets up to date."""
        for pod in self.cluster.list("pods").values():
            for mount in pod["spec"]["containers"][0]["volumeMounts"]:
                if "subPath" not in mount and "secret" in _volume_of(pod, mount):
                    self._bind(pod, mount)

    def endpoints(self, service):
        """The ready ones."""
        selector = f"kubernetes.io/service-name={service}"
        return [
            {**endpoint, "ports": {port["name"]: port["port"] for port in each["ports"]}}
            for each in self.cluster.list("endpointslices", "--selector", selector).values()
            for endpoint in each["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        ]

    def connect_network(self, outside):
        """Give this process the names and routes of a client inside the cluster, or outside it."""
        for name, service in self.cluster.list("services").items():
            spec = service["spec"]
            if spec["type"] == "LoadBalancer" if outside else spec["clusterIP"] != "None":
                self._proxy(name, spec)
        self._update_names(outside)

    def _update_names(self, outside=False):
        hosts = []
        for name, service in self.cluster.list("services").items():
            spec, domain = service["spec"], f"{name}.{self.cluster.namespace}.svc"
            if outside and spec["type"] == "LoadBalancer":
                if public := service["metadata"].get("annotations", {}).get(_EXTERNAL_NAME):
                    hosts.append((spec["clusterIP"], public))
            elif not outside and spec["clusterIP"] == "None":
                for each in self.endpoints(name):
                    hosts.append((each["addresses"][0], domain))
                    if own := each.get("hostname"):
                        hosts.append((each["addresses"][0], f"{own}.{domain}.cluster.local"))
            elif not outside:
                hosts.append((spec["clusterIP"], domain))
        self.name_hosts(hosts)

    @staticmethod
    def name_hosts(hosts):
        path = Path(os.environ["DEPLOY_SANDBOX"], "hosts")  # The sandbox's /etc/hosts.
        lines = (f"{address} {name}\n" for address, name in [("127.0.0.1", "localhost"), *hosts])
        with path.open("r+") as file:  # It is never empty, as a client may be reading it.
            file.write("".join(lines).ljust(path.stat().st_size, "\n"))

    def break_connections(self):
        for proxy in self._proxies:
            proxy.break_connections()

    def _replace_next(self):
        name = self._await_pod(lambda _, metadata: "deletionTimestamp" in metadata)
        leaving = self.pods[name]
        eventually(lambda: leaving.address not in self._ready_addresses(), 60)
        self._update_names()
        leaving.terminate()
        leaving.container.wait(timeout=leaving.grace_seconds)
        # Docker would give its address to the next pod, which a cluster seldom does.
        self._run(os.environ["BASE_IMAGE"], ["sleep", "infinity"])
        self.cluster.kubectl("delete", "pod", name, "--force", "--wait=false")
        self._await_pod(lambda each, metadata: each == name and metadata["uid"] != leaving.uid)
        pod = self.cluster.get("pod", name)
        self.pods[name] = Pod(pod, self._start(pod))
        self._report_when_ready(name)
        eventually(lambda: self.pods[name].address in self._ready_addresses(), 60)
        self._update_names()
        return leaving

    def _await_pod(self, condition):
        """The name of a scheduled pod that meets it."""

        def found():
            pods = self.cluster.list("pods").items()
            met = (n for n, p in pods if "nodeName" in p["spec"] and condition(n, p["metadata"]))
            return next(met, None)

        return eventually(found, 90)

    def _ready_addresses(self):
        (name, *_) = sorted(self.cluster.list("services"))  # The one where clients open leases.
        return {each["addresses"][0] for each in self.endpoints(name)}

    def _report_when_ready(self, name):
        pod = self.pods[name]
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            eventually(partial(pod.passes, probe), 240)
        self.cluster.report(name, ready=True, address=pod.address)

    def _proxy(self, name, spec):
        def backends(port):
            found = self.endpoints(name)
            return sorted((each["addresses"][0], each["ports"][port["name"]]) for each in found)

        for port in spec["ports"]:
            self._proxies.append(Proxy((spec["clusterIP"], port["port"]), partial(backends, port)))
            self.callback(self._proxies[-1].close)

    def _start(self, pod):
        spec, metadata = pod["spec"], pod["metadata"]
        (container,) = spec["containers"]
        variables = {
            each["name"]: each.get("value")
            or metadata[each["valueFrom"]["fieldRef"]["fieldPath"].removeprefix("metadata.")]
            for each in container["env"]
        }
        for source in container.get("envFrom", ()):
            variables = self.cluster.secret(source["secretRef"]["name"]) | variables
        user, confinement = spec["securityContext"], container["securityContext"]
        memory = container["resources"]["limits"]["memory"]
        return self._run(
            container["image"],
            [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], a) for a in container["args"]],
            environment=variables,
            hostname=spec["hostname"],
            domainname=f"{spec['subdomain']}.{self.cluster.namespace}.svc.cluster.local",
            user=f"{user['runAsUser']}:{user['runAsGroup']}",
            read_only=confinement["readOnlyRootFilesystem"],
            cap_drop=confinement["capabilities"]["drop"],
            security_opt=[] if confinement["allowPrivilegeEscalation"] else ["no-new-privileges"],
            mem_limit=memory[:-2] + _SUFFIXES[memory[-2:]],
            volumes=[self._bind(pod, mount) for mount in container["volumeMounts"]],
        )

    def _run(self, image, command, **options):
        started = self._engine.containers.run(image, command, detach=True, **options)
        self.callback(started.remove, force=True, v=True)
        started.reload()
        return started

    def _bind(self, pod, mount):
        volume = _volume_of(pod, mount)
        if claim := volume.get("persistentVolumeClaim"):
            root = self._claims[claim["claimName"]]
            _give_to_group(root, pod["spec"]["securityContext"])
            folder = root / mount.get("subPath", "")
        else:
            folder = self._folder / pod["metadata"]["uid"] / mount["name"]
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o777)
        if secret := volume.get("secret"):
            _project(self.cluster.secret(secret["secretName"]), folder, secret["defaultMode"])
        return f"{folder}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}"


def _volume_of(pod, mount):
    return next(each for each in pod["spec"]["volumes"] if each["name"] == mount["name"])


def _give_to_group(root, context):
    group, always = context.get("fsGroup"), context.get("fsGroupChangePolicy") != "OnRootMismatch"
    if group and (always or root.stat().st_gid != group):
        for path in (root, *root.rglob("*")):
            os.chown(path, -1, group)
            path.chmod(path.stat().st_mode | (0o2770 if path.is_dir() else 0o660))


def _project(files, folder, mode):
    """As a kubelet does: each name leads through one link, which is swapped for a new version."""
    (version := folder / f"..{secrets.token_hex(4)}").mkdir()
    for name, text in files.items():
        (version / name).write_text(text)
        (version / name).chmod(mode)
        with suppress(FileExistsError):
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")


class Pod:
    def __init__(self, pod, container):
        (self.spec,) = pod["spec"]["containers"]
        self.uid = pod["metadata"]["uid"]
        self.grace_seconds = pod["spec"]["terminationGracePeriodSeconds"]
        self.container = container
        self.address = container.attrs["NetworkSettings"]["IPAddress"]

    def passes(self, probe):
        self.container.reload()
        assert self.container.status == "running", self.container.logs().decode()
        target = self.spec[probe]["grpc"]
        request = health_pb2.HealthCheckRequest(service=target["service"])
        with grpc.insecure_channel(f"{self.address}:{target['port']}") as channel:
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=10)
            except grpc.RpcError:
                time.sleep(0.3)
                return False
        return reply.status == reply.SERVING

    def count(self, metric):
        """The sum of a metric, from the port that a ServiceMonitor scrapes."""
        (port,) = (p["containerPort"] for p in self.spec["ports"] if p["name"] == "metrics")
        with urlopen(f"http://{self.address}:{port}/metrics") as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        return sum(s.value for family in families for s in family.samples if s.name == metric)

    def terminate(self):
        hook = self.container.exec_run(self.spec["lifecycle"]["preStop"]["exec"]["command"])
        assert hook.exit_code == 0, hook.output
        self.container.kill("SIGTERM")


class Proxy:
    """Passes each TCP connection to the next backend in turn."""

    def __init__(self, address, backends):
        self._listener = socket.create_server(address)
        self._sockets = []
        threading.Thread(target=self._accept, args=(backends,), daemon=True).start()

    def break_connections(self):
        for each in list(self._sockets):
            _shut(each)

    def close(self):
        for each in (self._listener, *self._sockets):
            _shut(each)
            each.close()

    def _accept(self, backends):
        with suppress(OSError):
            for turn in itertools.count():
                near, _ = self._listener.accept()
                self._sockets.append(near)
                choices = backends()
                far = socket.create_connection(choices[turn % len(choices)])
                self._sockets.append(far)
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=_copy, args=pair, daemon=True).start()


def _copy(source, destination):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            destination.sendall(data)
    _shut(destination)


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
