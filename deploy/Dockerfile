# From the repository's root: docker build -f deploy/Dockerfile -t rubricd .
ARG BASE=python:3.14.8-slim-trixie

FROM ${BASE} AS build
WORKDIR /source
RUN python -m venv /opt/rubricd
COPY deploy/requirements.txt deploy/
RUN /opt/rubricd/bin/pip install --no-cache-dir --no-deps --only-binary :all: -r deploy/requirements.txt
COPY . .
RUN /opt/rubricd/bin/pip install --no-cache-dir --no-deps --no-build-isolation .

FROM ${BASE}
# The sandbox builds its system call filter with libseccomp.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libseccomp2 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home rubricd
COPY --from=build /opt/rubricd /opt/rubricd
ENV PATH=/opt/rubricd/bin:$PATH
USER 10001
WORKDIR /home/rubricd
ENTRYPOINT ["rubricd"]
