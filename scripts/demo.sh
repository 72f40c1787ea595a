#!/usr/bin/env bash
# Set up, then train a small model with DAPO on a CPU. Flags go to dapo.py: bash scripts/demo.sh --seed 1
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh
exec .venv/bin/python dapo.py --preset demo "$@"
