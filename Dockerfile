# Ebbtide on the CPU. UNTRIED: no Docker engine has built this file. See docs/install.md.

FROM python:3.11-bookworm AS build
COPY . /source
RUN python -m venv /opt/ebbtide && /opt/ebbtide/bin/pip install --no-cache-dir /source

FROM python:3.11-slim-bookworm
COPY --from=build /opt/ebbtide /opt/ebbtide
RUN useradd --create-home --uid 1000 ebbtide && install -d -o ebbtide -g ebbtide /cache
USER ebbtide
# Models and quantised weights are kept there.
ENV PATH=/opt/ebbtide/bin:$PATH XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --start-period=30m CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["ebbtide", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-1.7B-Instruct"]
