#!/bin/bash
# Install tvmdeploy into .venv and run its demo. Arguments go to `tvmdeploy demo`.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/setup.sh

# Most machines have both, and then the demo needs no root.
if ! command -v c++ >/dev/null || ! "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null; then
    install_system_packages g++ python3-venv
fi
install_project
exec tvmdeploy demo "$@"
