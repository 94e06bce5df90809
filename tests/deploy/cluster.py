"""A namespace of the sandbox's control plane, with nodes that exist only as objects."""

import base64
import json
import secrets

from tests.deploy.programs import CHART, run
from tests.support import eventually

GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}


class Cluster:
    """The namespace enforces the restricted Pod Security level."""

    def __init__(self):
        self.namespace = f"test-{secrets.token_hex(3)}"
        level = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.create("Namespace", self.namespace, labels=level)
        eventually(lambda: self.list("serviceaccounts"), 60)

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--namespace", self.namespace, *arguments, **options)

    def create(self, kind, name, api="v1", labels=None, **fields):
        metadata = {"name": name, "labels": labels}
        body = {"apiVersion": api, "kind": kind, "metadata": metadata, **fields}
        self.kubectl("create", "-f", "-", stdin=json.dumps(body))

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-o", "json"))

    def list(self, kind, *flags):
        items = json.loads(self.kubectl("get", kind, "-o", "json", *flags))["items"]
        return {item["metadata"]["name"]: item for item in items}

    def secret(self, name):
        data = self.get("secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def install(self, values, *flags):
        """Or upgrade."""
        place = ("outboard", CHART, "--namespace", self.namespace)
        return run("helm", "upgrade", "-i", *place, *flags, "-f", "-", stdin=json.dumps(values))

    def add_node(self, role, labels=None, taints=(), resources=None):
        # A name is never used twice, so no pod of an earlier test can count against the node.
        name = f"{role}.{self.namespace}"
        room = {"cpu": "64", "memory": "256Gi", "ephemeral-storage": "500Gi", "pods": "110"}
        self.create(
            "Node",
            name,
            labels={"kubernetes.io/hostname": name, **(labels or {})},
            spec={"taints": list(taints)},
            status={
                "capacity": room | (resources or {}),
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        )
        self.kubectl("taint", "node", name, "node.kubernetes.io/not-ready:NoSchedule-")

    def add_gpu_node(self, role, gpus=1, labels=None, taints=(GPU_TAINT,)):
        self.add_node(role, labels, taints, {"nvidia.com/gpu": str(gpus)})

    def placement(self, bound, waiting=0):
        """Once that many pods are bound and that many refused: each one's node, or why it waits."""

        def decided():
            pods = self.list("pods")
            nodes = {n: p["spec"].get("nodeName", "").partition(".")[0] for n, p in pods.items()}
            verdicts = {n.removeprefix("outboard-"): nodes[n] or _excuse(pods[n]) for n in pods}
            counts = (sum(map(bool, nodes.values())), len(pods))
            return counts == (bound, bound + waiting) and all(verdicts.values()) and verdicts

        try:
            return eventually(decided, 90)
        except AssertionError:
            raise AssertionError(self.kubectl("get", "pods,events")) from None

    def report(self, pod, ready, address="192.0.2.1"):
        """Say what a kubelet would about a running pod."""
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": address, "conditions": conditions}
        patch = json.dumps({"status": {**status, "podIPs": [{"ip": address}]}})
        self.kubectl("patch", "pod", pod, "--subresource", "status", "--patch", patch)

    def close(self):
        self.kubectl("delete", "namespace", self.namespace, "--wait=false")
        kinds = "statefulsets,pods,nodes,runtimeclasses"
        self.kubectl("delete", kinds, "--all", "--force", "--wait=false")


def _excuse(pod):
    return "".join(each.get("message", "") for each in pod["status"].get("conditions", ()))
