"""The manual's commands and snippets run, its tables of settings are current, and its links lead somewhere.

Models on the Hub are replaced by a tiny one, unless REAL_MODELS=1 is set.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import chats
import pytest
import tiny

import nemo_rl
from nemo_rl import cli
from nemo_rl.algorithms.settings import ALGORITHMS
from nemo_rl.cli.config import Config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
KEYS = {
    *Config.dotted_keys(),
    *(k for x in ALGORITHMS.values() for k in getattr(nemo_rl, x).Settings.dotted_keys("algorithm")),
}
FIRST = ["start.md", "ilql.md"]  # the other pages use the runs that these make
BLOCK = re.compile(r"(?:^`([\w.]+)`\n\n)?^```(\w+)\n(.*?)^```", re.M | re.S)
HUB = re.compile(r"HuggingFaceTB/SmolLM2-135M-Instruct|distilbert/distilgpt2|openai-community/gpt2")


def test_the_tables_of_settings_are_current_and_whole():
    filled = runpy.run_path(str(ROOT / "docs/make_settings.py"))["filled"]
    assert [page.name for page in PAGES if filled(page) != page.read_text()] == []
    assert {key for key in KEYS if f"| `{key}` |" not in MANUAL and not key.startswith("generation.eval.")} == set()


def test_every_setting_that_the_manual_names_exists():
    groups = "|".join({key.split(".")[0] for key in KEYS if "." in key})
    ours = re.sub(r"^\| [^|]* \|", "", (ROOT / "docs/trlx.md").read_text(), flags=re.M)  # less trlx's own column
    text = MANUAL.replace((ROOT / "docs/trlx.md").read_text(), ours)
    named = set(re.findall(rf"`((?:{groups})\.[a-z_.]+)[`=]", text))
    assert {
        key
        for key in named - KEYS - {"batch.mask", "trainer.callback_metrics"}
        if not key.endswith((".py", ".json", ".html"))
    } == set()


@pytest.mark.parametrize(
    "term", ["gradient accumulation", "KV cache", "learning rate", "system prompt", "RoPE", "resume", "out of memory"]
)
def test_the_fields_terms_can_be_searched_for(term):
    assert term in MANUAL


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles], anchor


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A folder with every file that the manual writes out, and a function that follows a page in it."""
    home, done = tmp_path_factory.mktemp("desk"), set()
    model = tiny.save_model(home / "tiny", "llama", max_position_embeddings=256)
    with_tools = tiny.save_chat_model(home / "with_tools", chats.template("qwen3"), positions=2048)
    for name, _, text in BLOCK.findall(MANUAL):
        if name:
            (home / name).write_text(text)

    def follow(name):
        if name not in done:
            done.add(name)
            (page,) = (page for page in PAGES if page.name == name)
            text = page.read_text() if os.environ.get("REAL_MODELS") else HUB.sub(model, page.read_text())
            text = text.replace("Qwen/Qwen3-1.7B", with_tools)
            for file, language, code in BLOCK.findall(text):
                if language == "bash":
                    for line in code.replace("\\\n", " ").splitlines():
                        command(shlex.split(line, comments=True))
                elif language == "python" and not file:
                    snippet(code)

    return home, follow


def command(words):
    """Installers, containers and Slurm are left out. A run is cut short, and one on eight ranks only planned."""
    if words[:1] == ["python"] and (example := re.fullmatch(r"examples/nemo_(\w+)\.py", words[1])):
        task = [] if any(word.startswith(("data.train", "task=")) for word in words) else ["task=randomwalks"]
        assert (ROOT / words[1]).exists()
        words = ["nemo-rl", "train", f"algorithm={example[1]}", *task, *words[2:]]
    if words[:1] != ["nemo-rl"]:
        return
    arguments = [*words[1:], "trainer.max_steps=1", "trainer.accelerator=cpu"] if words[1] == "train" else words[1:]
    if words[1] == "train" and "trainer.devices=8" in " ".join(words):
        cli.main(["plan", *arguments[1:]])
    elif words[1] == "train" and re.search("trainer.devices|--multirun", " ".join(words)):
        subprocess.run([sys.executable, "-m", "nemo_rl", *arguments], check=True)
    else:
        cli.main(arguments)


def snippet(code):
    if "devices=" in code:  # each rank runs the script
        subprocess.run([sys.executable, "-c", code.replace("devices=", 'accelerator="cpu", devices=')], check=True)
    else:
        exec(code, {})


@pytest.mark.parametrize(
    "name", [page.name for page in PAGES if re.search("^```(bash|python)", page.read_text(), re.M)]
)
def test_the_page_can_be_followed(name, desk, elsewhere, monkeypatch):
    home, follow = desk
    monkeypatch.chdir(home)
    for page in (*FIRST, name):
        follow(page)
    assert (home / "runs/dpo/export/config.json").exists()
