#!/usr/bin/env bash
# Prints the variables that point clients at the workers of `docker compose up`:
#
#   eval "$(scripts/compose-env.sh)"
#
# Arguments, such as --project-name, go to `docker compose`.
set -euo pipefail
compose=(docker compose "$@")

running=$("${compose[@]}" ps --services --status running)
for worker in pytorch:7701 tensorflow:7702 tflite:7703 caffe:7704; do
  if grep -qx "${worker%:*}" <<<"$running"; then
    found=${worker%:*}
    address=$("${compose[@]}" port "$found" "${worker#*:}")
    printf 'export OUTBOARD_%s=%q\n' "$(tr '[:lower:]' '[:upper:]' <<<"$found")" "$address"
  fi
done
if [ -z "${found-}" ]; then
  echo "No worker is running; start them with 'docker compose up --wait'." >&2
  exit 1
fi
token=$("${compose[@]}" exec -T "$found" cat /run/outboard/token </dev/null)
printf 'export OUTBOARD_TOKEN=%q\n' "$token"
# Clients would prefer the file, which holds some other worker's token.
if [ -n "${OUTBOARD_TOKEN_FILE-}" ]; then echo "export OUTBOARD_TOKEN_FILE="; fi
