# From the repository's root: docker build -f containers/Dockerfile -t nemo-rl-trainer .
ARG BASE=nvcr.io/nvidia/pytorch:26.06-py3
FROM ${BASE}

COPY setup.py pyproject.toml README.md LICENSE /opt/nemo-rl-trainer/
COPY conf /opt/nemo-rl-trainer/conf
COPY nemo_rl /opt/nemo-rl-trainer/nemo_rl
COPY examples /opt/nemo-rl-trainer/examples
WORKDIR /opt/nemo-rl-trainer

# The image's torch, Apex and Transformer Engine are built for each other. Pinning them makes pip
# fail where it would have replaced one.
RUN python -m pip list --format=freeze | grep -iE '^(torch|apex|transformer.engine[^=]*)==' > /opt/image-pins.txt \
    && python -m pip install --no-cache-dir --constraint /opt/image-pins.txt . \
    && rm -rf build *.egg-info \
    && nemo-rl --help

CMD ["python", "examples/nemo_ilql.py"]
