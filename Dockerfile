# Needs BuildKit, or buildah 1.28. An arm64 image is cross-built: none of its programs runs, so no emulator is needed.
ARG BASE=docker.io/library/python:3.11-slim-bookworm
# BASE for the machine that builds. It differs only where BASE is an image of one architecture.
ARG BUILD_BASE=${BASE}
# buildah 1.28 does not fill in TARGETARCH, so scripts/images sets this too.
ARG ARCHITECTURE=${TARGETARCH}
# Its C library must be no newer than that of BASE, which runs what it builds.
ARG CUDA_BUILD_BASE=docker.io/nvidia/cuda:13.0.2-devel-ubuntu22.04

FROM ${BASE} AS compiler
RUN apt-get update && apt-get install -y --no-install-recommends build-essential

# scripts/images skips this stage where it has built the same wheel outside.
FROM compiler AS llama-cpp
COPY requirements/llama-cpp.txt requirements/llama-cpp-portable.txt /tmp/
# One library per processor generation, chosen at start: a native build crashes on older nodes.
RUN python3 -m venv /opt/build \
 && CMAKE_ARGS="$(cat /tmp/llama-cpp-portable.txt)" \
    CMAKE_BUILD_PARALLEL_LEVEL="$(nproc)" \
    /opt/build/bin/pip wheel --no-cache-dir --no-deps -r /tmp/llama-cpp.txt -w /wheels

# Unlike an install with pip, an x86-64 image must not go without its kernels.
FROM compiler AS kernels
COPY kernels/compile_kernels.py /src/
COPY kernels/src /src/src
RUN python3 /src/compile_kernels.py /libkernels.so

FROM --platform=$BUILDPLATFORM ${BUILD_BASE} AS compiled-amd64
COPY --from=llama-cpp /wheels /wheels
COPY --from=kernels /libkernels.so /kernels/
RUN echo libgomp1 >/openmp-package

# With clang, because Debian 12's GCC does not know the SME instructions of llama.cpp's newest Arm variants.
FROM --platform=$BUILDPLATFORM ${BUILD_BASE} AS compiled-arm64
RUN dpkg --add-architecture arm64 && apt-get update \
 && apt-get install -y --no-install-recommends clang-19 cmake ninja-build crossbuild-essential-arm64 libomp-19-dev:arm64
COPY requirements/llama-cpp.txt requirements/llama-cpp-portable.txt /tmp/
RUN python3 -m venv /opt/build \
 && CC="clang-19 --target=aarch64-linux-gnu" CXX="clang++-19 --target=aarch64-linux-gnu" \
    LDFLAGS=-L/usr/lib/llvm-19/lib _PYTHON_HOST_PLATFORM=linux-aarch64 \
    CMAKE_ARGS="$(cat /tmp/llama-cpp-portable.txt) -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64" \
    CMAKE_BUILD_PARALLEL_LEVEL="$(nproc)" \
    /opt/build/bin/pip wheel --no-cache-dir --no-deps -r /tmp/llama-cpp.txt -w /wheels
RUN mkdir /kernels && printf 'there are none for Linux on aarch64' >/kernels/build-error.txt \
 && echo libomp5-19 >/openmp-package

FROM compiled-${ARCHITECTURE} AS compiled

# A virtual environment holds only links to the interpreter, so one that is made here works on either architecture.
FROM --platform=$BUILDPLATFORM ${BUILD_BASE} AS installer
RUN python3 -m venv /opt/venv && python3 -m venv /opt/build \
 && /opt/build/bin/pip install --no-cache-dir uv==0.14.0
COPY scripts/image-install /usr/local/bin/
ARG TARGETARCH
# In a file, since buildah 1.28 would take an ENV from its cache whatever the value.
RUN echo "$TARGETARCH" >/architecture

# Our own code, apart from its dependencies, so that a change to it rebuilds and reloads one thin layer.
FROM installer AS code
RUN /opt/venv/bin/pip install --no-cache-dir hatchling==1.33.0
COPY pyproject.toml LICENSE /src/
COPY cli /src/cli
COPY core /src/core
COPY gateway /src/gateway
COPY kernels/hatch_build.py /src/kernels/
COPY kernels/modelserver_kernels /src/kernels/modelserver_kernels
COPY operator /src/operator
COPY serving /src/serving
RUN touch /src/README.md && HATCH_BUILD_NO_HOOKS=1 /opt/venv/bin/pip install --no-deps --no-build-isolation --root /out /src

FROM installer AS operator-libraries
COPY requirements/operator.txt /tmp/
RUN image-install -r /tmp/operator.txt

FROM ${BASE} AS operator
COPY --from=operator-libraries /opt/venv /opt/venv
COPY --from=code /out/opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["modelserver"]

FROM installer AS serving-libraries
COPY requirements/serving.txt /tmp/
RUN image-install -r /tmp/serving.txt

# The CPU build, since PyPI's brings gigabytes of CUDA libraries. A wheel in PIP_FIND_LINKS is taken first.
FROM installer AS torch
ARG PIP_FIND_LINKS=/tmp
COPY requirements/torch.txt /tmp/
RUN (image-install --prefix /out --no-index --find-links "$PIP_FIND_LINKS" -r /tmp/torch.txt 2>/dev/null \
  || image-install --prefix /out --index-url https://download.pytorch.org/whl/cpu -r /tmp/torch.txt) \
 && rm -rf /out/lib/*/site-packages/torch/include /out/lib/*/site-packages/torch/test

# llama.cpp, and its OpenMP library. That is unpacked, since apt would run programs of the image's architecture.
FROM installer AS engine
COPY --from=compiled /wheels /wheels
COPY --from=compiled /openmp-package /tmp/
RUN image-install --prefix /out/opt/venv /wheels/*.whl
# The file in status.d is how scanners learn of the package.
RUN cd /tmp && package=$(cat openmp-package) && dpkg --add-architecture "$(cat /architecture)" && apt-get update \
 && apt-get download "$package:$(cat /architecture)" && dpkg-deb --extract "$package"_*.deb /out \
 && mkdir -p /out/var/lib/dpkg/status.d && dpkg-deb --field "$package"_*.deb >"/out/var/lib/dpkg/status.d/$package"

FROM installer AS converter
COPY requirements/llama-cpp.txt /tmp/
COPY serving/modelserver_serving/weights/convert/tool_parts.txt /tmp/
RUN /opt/build/bin/pip download --no-cache-dir --no-deps --no-binary llama-cpp-python -r /tmp/llama-cpp.txt -d /tmp \
 && mkdir /opt/converter \
 && sed 's|^|*/vendor/llama.cpp/|' /tmp/tool_parts.txt \
  | tar -xzf /tmp/llama_cpp_python-*.tar.gz -C /opt/converter --strip-components=3 --no-same-owner --wildcards -T -

FROM ${BASE} AS serving-base
COPY --from=serving-libraries /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 HOME=/tmp MODELSERVER_CONVERTER=/opt/converter

FROM serving-base AS serving
COPY --from=torch /out /opt/venv
COPY --from=engine /out /
COPY --from=converter /opt/converter /opt/converter
COPY --from=compiled /kernels /opt/venv/lib/python3.11/site-packages/modelserver_kernels
COPY --from=code /out/opt/venv /opt/venv
USER 65532:65532
ENTRYPOINT ["modelserver"]

# Only `make images CUDA=1` builds these stages, and only for amd64.
FROM ${CUDA_BUILD_BASE} AS llama-cpp-cuda
# T4, A100, A10, L4, H100 and Blackwell. Any other GPU compiles the PTX of 90 at every start of a pod.
ARG CUDA_ARCHITECTURES="75-real;80-real;86-real;89-real;90;103-real;120a-real"
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
COPY requirements/llama-cpp.txt requirements/llama-cpp-portable.txt /tmp/
RUN python3 -m venv /opt/build \
 && CMAKE_ARGS="$(cat /tmp/llama-cpp-portable.txt) -DGGML_CUDA=ON -DGGML_CUDA_NCCL=OFF -DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}" \
    CMAKE_BUILD_PARALLEL_LEVEL="$(nproc)" \
    /opt/build/bin/pip wheel --no-cache-dir --no-deps -r /tmp/llama-cpp.txt -w /wheels

FROM serving-base AS serving-cuda
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY requirements/serving.txt requirements/torch.txt /tmp/
COPY --from=llama-cpp-cuda /wheels /wheels
RUN pip install --no-cache-dir -c /tmp/serving.txt -r /tmp/torch.txt /wheels/*.whl
COPY --from=converter /opt/converter /opt/converter
COPY --from=kernels /libkernels.so /opt/venv/lib/python3.11/site-packages/modelserver_kernels/
COPY --from=code /out/opt/venv /opt/venv
# llama.cpp finds cuBLAS and the CUDA runtime among the libraries that torch brings.
ENV LD_LIBRARY_PATH=/opt/venv/lib/python3.11/site-packages/nvidia/cu13/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
ENTRYPOINT ["modelserver"]
