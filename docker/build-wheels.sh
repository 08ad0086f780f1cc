#!/bin/sh
# Builds opencv-contrib-python with CUDA and decord with NVDEC.
# Usage: build-wheels.sh OUTPUT_DIRECTORY "8.0;9.0"
set -eu
wheels=$1
architectures=$2
cd "$(dirname "$0")"
pinned() { sed -n "s/^$1==//p" constraints.txt; }
"$(scripts/find-python.sh)" -m venv tools

# opencv-python's tags are the last number of its versions.
opencv=$(pinned opencv-contrib-python)
git clone --depth 1 --recurse-submodules --shallow-submodules --branch "${opencv##*.}" \
  https://github.com/opencv/opencv-python
ENABLE_CONTRIB=1 MAKEFLAGS="-j$(nproc)" \
  CMAKE_ARGS="-DWITH_CUDA=ON -DCUDA_ARCH_BIN=$architectures -DWITH_NVCUVID=OFF -DWITH_NVCUVENC=OFF" \
  tools/bin/pip wheel --no-deps --wheel-dir "$wheels" ./opencv-python

# decord links to libnvcuvid, which is part of the driver and absent during a build. Any driver's
# copy will do for linking; the host's is mounted at run time.
apt-get update
apt-get download libnvidia-decode-580
dpkg --extract libnvidia-decode-580_*.deb driver
cp "$(find driver -type f -name 'libnvcuvid.so.*' | head -n 1)" /usr/local/cuda/lib64/libnvcuvid.so
git clone --depth 1 --recurse-submodules --branch "v$(pinned decord2)" \
  https://github.com/johnnynunez/decord2
cmake -S decord2 -B decord2/build -DUSE_CUDA=ON -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_CUDA_ARCHITECTURES="$(echo "$architectures" | tr -d .)"
cmake --build decord2/build --parallel "$(nproc)"
tools/bin/pip wheel --no-deps --wheel-dir "$wheels" ./decord2/python
