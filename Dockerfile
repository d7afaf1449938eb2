FROM python:3.14-slim AS base
RUN useradd --uid 10001 --create-home pagecast
WORKDIR /home/pagecast

# The traffic generator of docker-compose.yml.
FROM base AS traffic
COPY constraints.txt examples/send_views.py ./
RUN pip install --no-cache-dir --constraint constraints.txt kafka-python
USER 10001
ENTRYPOINT ["python", "send_views.py"]

FROM base AS worker
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[faust,registry]"
USER 10001
# Code for a generic processor, so that what is compiled here is used wherever the image runs.
ENV NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/home/pagecast/kernels
RUN python -m pagecast.precompile
ENTRYPOINT ["pagecast"]
