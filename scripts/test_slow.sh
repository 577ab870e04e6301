#!/bin/bash
# Install the frameworks that the slow tests compare with, then run those. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/setup.sh

build=(cmake g++ make python3-venv)
opencl=(ocl-icd-libopencl1 opencl-c-headers pocl-opencl-icd)
arm=(g++-aarch64-linux-gnu libc6-armhf-cross llvm-22 qemu-user)
android=(aapt android-framework-res apksigner default-jdk-headless kotlin proguard-cli zipalign)
install_system_packages "${build[@]}" "${arm[@]}" "${opencl[@]}" "${android[@]}" iproute2 openssh-client
install_project dev,models
# The tested release. PyPI's is a CUDA build, so a CPU build that is already there is kept.
pip show --quiet torch 2>/dev/null || pip install --quiet torch==2.13.0
install_project dev,benchmarks,models,tflite,keras,tensorflow,pytorch,transformers,exporters

# Without their dependencies: OpenVINO's telemetry, and TensorFlow's GPU build.
series=$(pip list --format=freeze | sed -nE 's/^tensorflow([-_]cpu)?==([0-9]+\.[0-9]+).*/\2/p' | head -1)
pip install --quiet --no-deps openvino MNN ai-edge-litert "tf-keras==$series.*"
exec pytest -m slow "$@"
