import os
import tempfile

import pytest

# Before huggingface_hub reads it. Every test run starts with an empty cache, and leaves the user's alone.
_CACHE = tempfile.TemporaryDirectory()
os.environ |= {"HF_ASSETS_CACHE": _CACHE.name, "XDG_STATE_HOME": _CACHE.name}
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ["USE_HUB_KERNELS"] = "NO"  # on a GPU, transformers would download kernels for its models
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # the Hub's HTTP client overflows on one of over 24 days
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 86_400))

import tiny  # noqa: E402
import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is defined


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow cases that are marked `exhaustive`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    llama3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
    llama3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    made = {
        "gpt2": tiny.save_model(home / "gpt2", "gpt2"),
        "gpt2_heads": tiny.save_model(home / "gpt2_heads", "gpt2", heads=2),
        "llama": tiny.save_model(home / "llama", "llama"),
        "llama_head": tiny.save_model(home / "llama_head", "llama", heads=1, attention_bias=True, mlp_bias=True),
        "llama_tied": tiny.save_model(
            home / "tied", "llama", tie_word_embeddings=True, rope_parameters=llama3, head_dim=16
        ),
    }
    made |= {name: tiny.save_model(home / name, name) for name in tiny.FAMILIES.keys() - made.keys()}
    return made | {
        # Wider and shallower than its students, with a vocabulary that is padded further.
        "teacher": tiny.save_model(home / "teacher", "gpt2", seed=3, n_embd=48, n_layer=4, vocab_size=70),
        "scorer": tiny.save_model(home / "scorer", "qwen3", classifier=True, max_position_embeddings=128),
        "gpt2_adapter": tiny.save_adapter(home / "gpt2_adapter", made["gpt2"]),
        "llama_adapter": tiny.save_adapter(home / "llama_adapter", made["llama"]),
        "attention_adapter": tiny.save_adapter(
            home / "attention_adapter", made["qwen3_moe"], only=["q_proj", "v_proj"]
        ),
        "llama_top_adapter": tiny.save_adapter(home / "llama_top_adapter", made["llama"], layers=[2, 3, 4]),
    }


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    from nemo_rl.launch import signals

    monkeypatch.chdir(tmp_path)
    with signals.listening():  # puts back the handlers that `cli.main` replaces
        yield


@pytest.fixture
def as_on_a_gpu():
    """Gives the CPU the back end of a GPU."""
    if torch.cuda.is_available():
        pytest.skip("the GPU itself is tested")
    import jobs

    with jobs.as_on_a_gpu() as kernels:
        yield kernels
