# stepdeck without torch: the recorder, the console and every other command but our own engine.
#   docker build -t stepdeck .
FROM python:3.12-slim AS build
WORKDIR /src
RUN python -m venv /opt/stepdeck

# pip cannot leave one dependency out, so it is given the others by name.
COPY pyproject.toml ./
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['parquet'], sep='\n')" \
    | grep -v '^torch\b' > requirements.txt \
    && /opt/stepdeck/bin/pip install --no-cache-dir --only-binary :all: -r requirements.txt

# With no C compiler the build leaves out the CPU kernels, which only our engine uses.
COPY setup.py MANIFEST.in README.md LICENSE ./
COPY engine_bridge engine_bridge
COPY storage storage
COPY recipes recipes
COPY console console
RUN /opt/stepdeck/bin/pip install --no-cache-dir --no-deps .

FROM python:3.12-slim
COPY --from=build /opt/stepdeck /opt/stepdeck
RUN useradd --uid 10001 --create-home stepdeck && install -d -o stepdeck -m 700 /data
ENV PATH=/opt/stepdeck/bin:$PATH STEPDECK_DB=/data/history.db
USER 10001
WORKDIR /data
VOLUME /data
ENTRYPOINT ["stepdeck"]
CMD ["--help"]
