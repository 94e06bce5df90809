#!/usr/bin/env bash
# Prints a class path with Netty's OpenSSL library added. Maven's debian profile runs it.
# Usage: scripts/debian-classpath.sh CLASSPATH NEW_FOLDER
set -euo pipefail

# Debian installs the library under a name that Netty does not look for.
mkdir -p "$2/META-INF/native"
ln -sf /usr/lib/*/jni/libnetty-tcnative.so "$2/META-INF/native/libnetty_tcnative.so"
echo "$1:$2"
