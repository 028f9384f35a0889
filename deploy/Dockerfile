# Build from the repository's root: docker build -f deploy/Dockerfile --target gpu|cpu|api .
# Packages come before the source in each target, so a change of code rebuilds one small layer.

# The full image, because reasoning-gym needs a package that has to be compiled.
FROM python:3.14.8-trixie AS tools
RUN pip install --no-cache-dir uv==0.14.1 hatchling==1.33.0
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1

FROM tools AS wheel
WORKDIR /src
COPY pyproject.toml README.md /src/
COPY services /src/services
COPY clients/python/millrace_client /src/clients/python/millrace_client
RUN hatchling build --target wheel --directory /wheel

FROM tools AS api-packages
COPY deploy/requirements/api.txt /pins/
RUN python -m venv --without-pip /opt/millrace \
    && uv pip install --python /opt/millrace --no-deps -r /pins/api.txt

FROM api-packages AS cpu-packages
COPY deploy/requirements/workers.txt /pins/
RUN uv pip install --python /opt/millrace --no-deps -r /pins/workers.txt
RUN uv pip install --python /opt/millrace --no-deps --torch-backend cpu torch==2.16.0

FROM python:3.14.8-slim-trixie AS slim
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/*
COPY deploy/add-user.sh /usr/local/sbin/
RUN sh /usr/local/sbin/add-user.sh
ENV PATH=/opt/millrace/bin:$PATH
WORKDIR /home/millrace
CMD ["millrace", "--help"]

# The api or the sandbox, which never import torch.
FROM slim AS api
COPY --from=api-packages /opt/millrace /opt/millrace
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl
USER 10001:10001

# Any service, on a CPU.
FROM slim AS cpu
COPY --from=cpu-packages /opt/millrace /opt/millrace
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl
USER 10001:10001

# Any service, on NVIDIA GPUs. Our packages stand in front of the image's torch and vLLM.
FROM vllm/vllm-openai:v0.36.0 AS gpu
COPY deploy/add-user.sh /usr/local/sbin/
RUN sh /usr/local/sbin/add-user.sh
COPY deploy/requirements/api.txt deploy/requirements/workers.txt /pins/
RUN python3 -m venv --without-pip --system-site-packages /opt/millrace \
    && uv pip install --python /opt/millrace --no-cache --no-deps \
        -r /pins/api.txt -r /pins/workers.txt
ENV PATH=/opt/millrace/bin:$PATH
WORKDIR /home/millrace
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl
USER 10001:10001
ENTRYPOINT []
CMD ["millrace", "--help"]
