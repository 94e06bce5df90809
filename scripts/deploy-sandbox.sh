#!/usr/bin/env bash
# Runs a command beside a Docker engine and a Kubernetes control plane of its own:
#
#   scripts/deploy-sandbox.sh TOOLS COMMAND...
#
# TOOLS is the folder that `make deploy-tools` fills. Everything runs in a new network namespace with
# no route out, so no bridge, rule or image pull reaches the machine or the internet, and everything
# is removed afterwards. There is no kubelet, which would rewrite the machine's sysctls.
set -euo pipefail
tools=$(realpath "$1")
shift

[ "$(id -u)" = 0 ] || { echo "The sandbox needs root." >&2; exit 1; }
for program in dockerd iptables ip openssl kube-apiserver; do
  command -v $program >/dev/null || { echo "The sandbox needs $program." >&2; exit 1; }
done

dir=$(mktemp -d /tmp/outboard-test-XXXXXX) # Short, because it holds sockets.
name=$(basename "$dir")
inside=(nsenter --net="/run/netns/$name") # `ip netns exec` would hide the cgroups.
private=(unshare --mount --propagation private)
bridge=172.17.0.1
services=10.96.0.0/24
daemons=()
had_containerd=$([ -e /opt/containerd ] && echo yes || true)

umask 022 # Containers read the tests' files as another user.
unset "${!DOCKER_@}" "${!COMPOSE_@}" "${!HELM_@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
export DOCKER_HOST=unix://$dir/docker.sock DOCKER_CONFIG=$dir/docker-cli
export DOCKER_BUILDKIT=0 # BuildKit would leave the caller's cgroup.
export KUBECONFIG=$dir/kubeconfig KUBECACHEDIR=$dir/kube-cache
export DEPLOY_SANDBOX=$dir BASE_IMAGE=outboard-test-base

start() {
  "${inside[@]}" setsid "${@:2}" >"$dir/$1.log" 2>&1 </dev/null &
  daemons=($! "${daemons[@]}")
}

await() {
  local give_up=$((SECONDS + 180))
  until "${inside[@]}" "${@:2}" >/dev/null 2>&1; do
    if ((SECONDS > give_up)); then
      echo "The sandbox's $1 did not start:" >&2
      tail -n 30 "$dir/$1.log" >&2
      exit 1
    fi
    sleep 0.3
  done
}

tear_down() {
  set +e
  trap '' INT TERM
  docker ps --all --quiet 2>/dev/null | xargs --no-run-if-empty docker rm --force >/dev/null 2>&1
  for pid in "${daemons[@]}"; do
    kill "$pid" 2>/dev/null
    timeout 30 tail --pid "$pid" --sleep-interval 0.1 --follow /dev/null || kill -KILL "$pid"
  done
  find /sys/fs/cgroup -depth -type d \( -name "$name" -o -path "*/$name/*" \) -exec rmdir {} + 2>/dev/null
  ip netns delete "$name"
  [ "$had_containerd" ] || rmdir /opt/containerd/{bin,lib,} 2>/dev/null
  rm -rf --one-file-system "$dir"
}
trap tear_down EXIT
trap 'exit 130' INT TERM

ip netns add "$name"
ip -n "$name" link set lo up
ip -n "$name" address add $services dev lo # So that a test can answer on a Service's address.

# Docker
echo "{\"deprecated-key-path\": \"$dir/key.json\"}" >"$dir/daemon.json" # Or it writes to /etc.
start dockerd "${private[@]}" sh -c 'mount -t tmpfs tmpfs /run && exec "$@"' - \
  dockerd --config-file "$dir/daemon.json" --host "$DOCKER_HOST" --data-root "$dir/data" \
  --exec-root "$dir/exec" --pidfile "$dir/dockerd.pid" --cgroup-parent "$name" --bip $bridge/16
mkdir -p "$DOCKER_CONFIG/cli-plugins"
ln -s "$tools/conda/bin/docker-compose" "$DOCKER_CONFIG/cli-plugins/"
start wheels python3 -m http.server 8099 --directory "$tools/wheels"

# Kubernetes
openssl genrsa -out "$dir/accounts.key" 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >"$dir/tokens.csv"
start etcd etcd --data-dir "$dir/etcd" --unsafe-no-fsync --listen-peer-urls http://127.0.0.1:2380 \
  --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
start apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$dir/certs" \
  --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
  --token-auth-file "$dir/tokens.csv" --authorization-mode RBAC \
  --service-cluster-ip-range $services --service-account-issuer https://127.0.0.1:6443 \
  --service-account-key-file "$dir/accounts.key" \
  --service-account-signing-key-file "$dir/accounts.key"
(umask 077 && cat >"$KUBECONFIG") <<YAML
apiVersion: v1
kind: Config
clusters:
  - name: test
    cluster: {server: "https://127.0.0.1:6443", certificate-authority: $dir/certs/apiserver.crt}
users: [{name: test, user: {token: "$token"}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
current-context: test
YAML

await dockerd docker version
docker import --change "ENV PATH=/usr/bin:/bin PIP_NO_INDEX=1 PIP_TRUSTED_HOST=$bridge \
  PIP_FIND_LINKS=http://$bridge:8099/" "$tools/base.tar" $BASE_IMAGE >/dev/null
await wheels bash -c "</dev/tcp/$bridge/8099"

await apiserver kubectl get --raw /readyz
# The tests' nodes send no heartbeats, so the controller that would evict their pods is off.
start controllers kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false \
  --secure-port 0 --service-account-private-key-file "$dir/accounts.key" \
  --flex-volume-plugin-dir "$dir/flex" '--controllers=*,-nodelifecycle'
start scheduler kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
await controllers kubectl get serviceaccount default

# The command gets an /etc/hosts of its own, which stands in for the cluster's DNS.
echo "127.0.0.1 localhost" >"$dir/hosts"
export GRPC_DNS_RESOLVER=native # gRPC's own would merge the names that share an address.
"${inside[@]}" "${private[@]}" sh -c 'mount --bind "$0" /etc/hosts && exec "$@"' "$dir/hosts" "$@"
