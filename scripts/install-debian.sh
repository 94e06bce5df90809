#!/usr/bin/env bash
# Installs Debian packages, unless they are all there already.
# Usage: scripts/install-debian.sh PACKAGE...
set -euo pipefail

installed=$(dpkg-query --show --showformat '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed || true)
if ((installed < $#)); then
  apt-get update --quiet
  DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "$@"
fi
