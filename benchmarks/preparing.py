"""Reading and tokenizing a file of chats: our cache's fill, or what TRL's `SFTTrainer` does before its first step."""

import json
import random
import re
import signal
import time
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import shapes
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from workloads import append_rows

_WORDS = re.findall(r"\S+", " ".join(topics.values()))  # Python's own manual, as English that needs no download
_MARKERS = ["<|im_end|>", "<|im_start|>"]


def make_model(folder: Path, **changes: int) -> Path:
    """A tiny model with a byte-level tokenizer and Qwen2.5's chat template, which TRL ships."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    core.train_from_iterator(topics.values(), trainers.BpeTrainer(vocab_size=8192, special_tokens=_MARKERS, **options))
    template = (Path(find_spec("trl").origin).with_name("chat_templates") / "qwen2_5.jinja").read_text()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_MARKERS[0], pad_token=_MARKERS[1])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    config = shapes.config("tiny-llama", **changes)
    config.vocab_size = len(tokenizer)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def make_chats(path: Path, count: int, answers: int) -> Path:
    """Each has `answers` questions of 10 to 50 words, with answers of 20 to 120."""
    rng = random.Random(0)

    def message(role: str, fewest: int, most: int) -> dict:
        start = rng.randrange(len(_WORDS) - most)
        return {"role": role, "content": " ".join(_WORDS[start : start + rng.randint(fewest, most)])}

    with path.open("w") as file:
        for _ in range(count):
            chat = [turn for _ in range(answers) for turn in (message("user", 10, 50), message("assistant", 20, 120))]
            file.write(json.dumps({"messages": chat}) + "\n")
    return path


def main(side: str, model: Path, data: Path, processes: int, run: Path) -> None:
    """Imports are not timed. Loading the tokenizer is."""
    import datasets

    AutoTokenizer.from_pretrained(model)  # transformers imports most of itself on first use
    loaded = AutoModelForCausalLM.from_pretrained(model)
    if side == "ours":
        from nemo_rl.data.encoder import ChatEncoder
        from nemo_rl.data.files import Records
        from nemo_rl.data.rows import Reader
        from nemo_rl.data.store import prepare
        from nemo_rl.models.pretrained import PretrainedModel

        began = time.perf_counter()
        reader = Reader(ChatEncoder.of(PretrainedModel(str(model))), answers="plain")
        rows = len(prepare(Records("data.train", [str(data)]), reader, processes))
    else:
        from trl import SFTConfig, SFTTrainer

        datasets.disable_progress_bars()
        options = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": None}
        settings = SFTConfig(run, dataset_num_proc=processes if processes > 1 else None, **options)
        began = time.perf_counter()
        chats = datasets.load_dataset("json", data_files=str(data), split="train", cache_dir=str(run / "cache"))
        rows = len(SFTTrainer(loaded, settings, train_dataset=chats).train_dataset)
    append_rows(run / "metrics.jsonl", [{"seconds": time.perf_counter() - began, "rows": rows}])
    signal.pause()  # so that its memory can be read
