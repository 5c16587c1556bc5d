from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
GROUPS = [path.name for path in (ROOT / "conf").iterdir() if path.is_dir() and path.name[0] != "_"]

setup(
    name="nemo-rl-trainer",
    version="0.3.0",
    description="SFT, DPO, ILQL, PPO, GRPO and more, as Lightning modules on Megatron-Core",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.12",  # which NGC's images have up to 26.11. The project is developed and tested on 3.15.
    packages=[
        *find_packages(include=["nemo_rl", "nemo_rl.*"]),
        "nemo_rl.conf",
        *(f"nemo_rl.conf.{group}" for group in GROUPS),
    ],
    package_dir={"nemo_rl": "nemo_rl", "nemo_rl.conf": "conf"},
    package_data={"": ["*.yaml", "*.jinja"]},
    install_requires=[
        # Each upper bound is on a library whose private parts we touch, and is raised once the tests pass with it.
        "torch>=2.11,<2.17",  # an NGC image brings its own
        "megatron-core>=0.21,<0.22",
        "nemo_toolkit>=3.0",
        "pytorch-lightning>=2.6,<2.7,!=2.6.2,!=2.6.3",  # those two were reported compromised
        "hydra-core>=1.3",
        "omegaconf>=2.3",
        "transformers>=5.22.2,<6",  # earlier ones lose the spaces of some byte-level tokenizers
        "datasets>=4.0",
        "filelock",
        "fla-core>=0.6",  # the kernels of Qwen3.5's delta nets, which only a GPU loads
        "huggingface_hub",
        "jinja2",
        "matplotlib",
        "numpy",
        "packaging",
        "protobuf",
        "psutil",
        "pyarrow",
        "pydantic>=2.10",
        "pyyaml",
        "requests",
        "rich",
        "safetensors",
        "sentencepiece",
        "tensorboard",
        "tokenizers",
        "tqdm",
        "urllib3>=2",
        "xxhash",
        "zstandard",
    ],
    extras_require={
        "wandb": ["wandb"],
        "test": [
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "peft",
            "triton>=3.6,<3.10",
            "trl~=1.21.0",
            "selenium",
            "wandb",
            "ruff",
            "mypy",
            "import-linter",
        ],
    },
    entry_points={"console_scripts": ["nemo-rl = nemo_rl.cli:main"]},
)
