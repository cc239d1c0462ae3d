# docker build -t kmeans-dask:0.3.0 --build-arg EXTRAS=s3,geo .
FROM python:3.13-slim

ARG EXTRAS=s3
COPY . /source
RUN pip install --no-cache-dir -c /source/requirements/run.txt "/source[${EXTRAS}]" \
    && rm -r /source \
    && useradd --create-home --uid 10001 --user-group kmeans

USER 10001
WORKDIR /home/kmeans
# It stays writable, because a CPU with another instruction set compiles again.
ENV NUMBA_CACHE_DIR=/home/kmeans/.cache/numba
RUN kmeans-dask warm

ENTRYPOINT ["kmeans-dask"]
CMD ["--help"]
