# make docker                      the image to use
# make docker TARGET=source-builds adds OpenCV with CUDA and decord with NVDEC (about an hour)
# The cuda-toolkit version in constraints.txt, which is PyTorch's.
ARG CUDA=13.2.2

# PyTorch's wheels bring the CUDA libraries and NVRTC, so the smallest CUDA image is enough.
# torch.compile needs the compilers. Ubuntu's python3 only installs uv, which installs our Python.
FROM nvidia/cuda:${CUDA}-base-ubuntu24.04 AS installed
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates g++ gcc python3-venv libgl1 libglib2.0-0t64 fonts-dejavu-core \
 && rm -rf /var/lib/apt/lists/*
ENV UV_PYTHON_INSTALL_DIR=/opt/python
WORKDIR /src
COPY .python-version pyproject.toml setup.cfg constraints.txt README.md cli.py docker/install.sh ./
COPY scripts scripts
COPY pipeline pipeline
COPY models models
RUN ./install.sh /opt/jolo
# Without `video` the driver hides NVDEC. Caches go under /tmp, which any user id can write to,
# and USER is set since PyTorch looks the name up and an arbitrary id has none.
ENV PATH=/opt/jolo/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    HOME=/tmp \
    USER=jolo \
    XDG_CACHE_HOME=/tmp/cache \
    NUMBA_CACHE_DIR=/tmp/cache/numba \
    CUPY_CACHE_DIR=/tmp/cache/cupy
RUN useradd --uid 10001 --no-create-home jolo && install -d -m 1777 /workspace
WORKDIR /workspace
ENTRYPOINT ["jolo"]

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS wheels
ARG CUDA_ARCHITECTURES="8.0;9.0"
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    build-essential ca-certificates cmake git pkg-config python3-venv \
    libavcodec-dev libavdevice-dev libavfilter-dev libavformat-dev libswresample-dev libswscale-dev \
 && rm -rf /var/lib/apt/lists/*
COPY .python-version constraints.txt docker/build-wheels.sh /build/
COPY scripts /build/scripts
RUN /build/build-wheels.sh /wheels "${CUDA_ARCHITECTURES}"

FROM installed AS source-builds
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    cuda-libraries-13-2 libavcodec60 libavdevice60 libavfilter9 libavformat60 libswscale7 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=wheels /wheels /wheels
RUN pip uninstall -y opencv-contrib-python decord2 \
 && pip install --no-cache-dir --no-deps /wheels/*.whl
USER 10001

FROM installed AS jolo
USER 10001
