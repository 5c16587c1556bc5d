"""The report page, on run folders written here. Curves are read back from the SVG by their axes' labels."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from html import unescape
from http.server import HTTPServer, SimpleHTTPRequestHandler
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from nemo_rl.errors import UserError
from nemo_rl.page import write_page

MARKUP = [
    "<script>document.title = 'ran'</script>",
    "</div></details><img src=leak.png onerror=\"document.title = 'ran'\">",
    "<style>@import 'leak.css'; body { display: none }</style><iframe src=leak.html></iframe><!--",
    "\n\"'&amp; {{ 7 * 7 }} $\\frac{1$\n\tسلم 👩\u200d🔬",
]
UNSEEN = {"a\0b\x1b[0m\r": "a⟨U+0000⟩b⟨U+001B⟩[0m⟨U+000D⟩", "\u202egpj\u2028\ud83d": "⟨U+202E⟩gpj⟨U+2028⟩⟨U+D83D⟩"}
NAME, METRIC = "<u>$\\bad{$ \"'&", "eval/<svg onload=alert(1)>$\\bad{$"


def make_run(path, rows=(), completions=None, algorithm="ppo.PPO", **settings):
    (path / "completions").mkdir(parents=True)
    config = {
        "algorithm": {"_target_": f"nemo_rl.algorithms.{algorithm}"},
        "model": {"path": "org/model"},
        "parallel": {"tensor": 2, "pipeline": 4},
        "run": {"dir": str(path)},
        "trainer": {"accelerator": "cuda", "devices": 8, "num_nodes": 2, "precision": "bf16-true", "max_steps": 50},
    }
    (path / "config.yaml").write_text(yaml.safe_dump(config | settings))
    files = {f"completions/step_{step}.jsonl": lines for step, lines in (completions or {}).items()}
    for name, lines in (files | {"metrics.jsonl": rows}).items():
        (path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def completion(prompt, output, reward=None):
    return {"prompt": prompt, "output": output, "reward": reward, "finish": "eos"}


def render(*runs):
    write_page(runs, runs[0] / "report.html")
    return (runs[0] / "report.html").read_text(encoding="utf-8")


def words(page):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", page)).split())


def plotted(page, metric, part="curve-0"):
    """[points, 2] of steps and values, as a reader would take them off the chart."""
    svg = ElementTree.fromstring(re.search(rf"<b>{metric}</b>.*?(<svg.*?</svg>)", page, re.S)[1])

    def corners(group):
        return np.array(re.findall(r"[ML] (\S+) (\S+)", group.find(".//{*}path").get("d")), dtype=float)

    groups = {group.get("class", ""): group for group in svg.findall(".//{*}g")}
    points = corners(groups[part])
    if "band" in part and (use := groups[part].find(".//{*}use")) is not None:
        points += [float(use.get("x")), float(use.get("y"))]
    for axis, kind in enumerate(["xtick", "ytick"]):
        ticks = [group for name, group in groups.items() if name.startswith(kind)]
        labels = [float(tick.find(".//{*}text").text.replace("\N{MINUS SIGN}", "-")) for tick in ticks]
        points[:, axis] = np.polyval(np.polyfit([corners(tick)[0, axis] for tick in ticks], labels, 1), points[:, axis])
    return points.round(3)


def test_curves_hold_each_runs_values(tmp_path):
    rows = [{"step": 0, "eval/mine": -1.5}, {"step": 1, "train/loss": 3}, {"step": 2, "train/loss": None}]
    first = make_run(tmp_path / "a", [*rows, {"step": 3, "train/loss": 0.25, "eval/mine": 2.0}])
    second = make_run(tmp_path / "b", [{"step": s, "train/loss": s / 2, "train/margin": -s} for s in (1, 4)])
    page = render(first, second)
    assert plotted(page, "train/loss").tolist() == [[1, 3], [3, 0.25]]
    assert plotted(page, "train/loss", "curve-1").tolist() == [[1, 0.5], [4, 2]]
    assert plotted(page, "eval/mine").tolist() == [[0, -1.5], [3, 2]]
    assert plotted(page, "train/margin", "curve-1").tolist() == [[1, -1], [4, -4]]
    assert "a: 1 not finite." in page


def test_win_rate_has_its_interval_and_length_its_baseline(tmp_path):
    names = ["step", *(f"eval/{n}" for n in ("win_rate", "win_rate_low", "win_rate_high", "length", "baseline_length"))]
    rows = [dict(zip(names, row, strict=True)) for row in [(0, 0.4, 0.3, 0.6, 10, 20), (10, 0.8, 0.7, 0.85, 30, 20)]]
    page = render(make_run(tmp_path / "a", rows))
    assert plotted(page, "eval/win_rate").tolist() == [[0, 0.4], [10, 0.8]]
    assert set(map(tuple, plotted(page, "eval/win_rate", "band-0"))) == {(0, 0.3), (0, 0.6), (10, 0.7), (10, 0.85)}
    assert plotted(page, "eval/win_rate", "even")[:, 1].tolist() == [0.5, 0.5]
    assert plotted(page, "eval/length", "baseline-0").tolist() == [[0, 20], [10, 20]]
    page = render(make_run(tmp_path / "b", rows[:1]))
    assert plotted(page, "eval/win_rate", "interval-0").tolist() == [[0, 0.3], [0, 0.6]]


def test_a_long_curve_is_averaged_and_keeps_its_spike(tmp_path):
    losses = np.linspace(2, 1, 90_000)
    losses[54_321] = 9
    page = render(make_run(tmp_path / "a", [{"step": step, "train/loss": loss} for step, loss in enumerate(losses)]))
    np.testing.assert_allclose(plotted(page, "train/loss")[:, 1], losses.reshape(300, 300).mean(1), atol=1e-3)
    band = plotted(page, "train/loss", "band-0")
    assert band[band[:, 1].argmax()].tolist() == [pytest.approx(54_321, abs=150), 9]
    assert "90,000 values as 300 means" in page
    assert len(page) < 60_000


def test_phases_add_up_to_the_steps_without_evaluation(tmp_path):
    times = {"time/step": 10, "time/teacher": 6, "time/forward": 3, "time/eval": 45, "time/eval_generation": 20}
    text = words(render(make_run(tmp_path / "a", [{"step": step} | times for step in (1, 2)])))
    assert "teacher 12 s 60% forward 6 s 30% other 2 s 10% Steps took 20 s." in text
    assert "another 1.5 min, with 40 s of it generating" in text


def test_runs_of_one_name_are_told_apart_with_their_differences(tmp_path):
    first = make_run(tmp_path / "x/run", [{"step": 7}], optim={"lr": 0.1, "clip": 1}, extra=3)
    second = make_run(tmp_path / "y/run", algorithm="ilql.ILQL", optim={"lr": 0.2, "clip": 1})
    text = words(render(first, second, first))
    assert "2 runs x/run Algorithm PPO Model org/model" in text
    assert re.search(
        "2 nodes . 8 cuda, bf16-true Layout tensor 2 . pipeline 4 Steps 7 of 50 y/run Algorithm ILQL", text
    )
    assert "Settings that differ (3)" in text
    assert "extra 3 \N{EN DASH} optim.lr 0.1 0.2" in text


def test_completions_are_matched_by_prompt_across_runs(tmp_path):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    steps = {
        step: [completion("twice", f"one{step}"), completion("twice", f"two{step}"), completion(chat, "Hi", 0)]
        for step in (2, 10)
    }
    second = make_run(tmp_path / "b", completions={5: [completion(chat, "Yo", 1.5) | {"finish": "length"}]})
    text = words(render(make_run(tmp_path / "a", completions=steps), second))
    assert text.endswith(
        "Completions Hello system Be brief user Hello a Step 2 · reward 0 Hi Step 10 · reward 0 Hi "
        "b Step 5 · reward 1.5 · truncated at the length limit Yo "
        "twice twice a Step 2 one2 Step 10 one10 twice twice a Step 2 two2 Step 10 two10"
    )


def test_what_is_left_out_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_rl.page.charts.MAX_CHARTS", 1)
    chat = [{"role": "user", "content": f"turn{turn}"} for turn in range(20)]
    rows = [completion(chat, "start" + "x" * 5000 + "end"), *(completion(f"p{row}", "y") for row in range(29))]
    run = make_run(tmp_path / "a", [{"step": 0, "eval/a": 1, "eval/b": 2}], dict.fromkeys(range(15), rows))
    text = words(render(run))
    assert "8 of 15 evaluations, evenly spaced. 24 of 30 prompts." in text
    assert re.findall(r"Step (\d+)", text) == ["0", "2", "4", "6", "8", "10", "12", "14"] * 24
    assert re.search("startx{995} ⟨3,008 characters left out⟩ x{997}end", text)
    assert "turn0 ⟨12 messages left out⟩ user turn13" in text
    assert "Metrics without a chart of their own (1) Last value a eval/b 2" in text


def test_a_killed_run_shows_what_it_wrote(tmp_path):
    run = make_run(tmp_path / "a", [{"step": 0, "eval/reward": 0.5, "eval/loss": None}])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1, "train/loss": 0.')
    (run / "config.yaml").write_text("{")
    page = render(run)
    assert plotted(page, "eval/reward").tolist() == [[0, 0.5]]
    for said in ("metrics.jsonl left out: 1", "eval/loss not finite", "config.yaml is missing", "No evaluation"):
        assert said in words(page)


def test_a_run_that_has_just_begun_has_a_page(tmp_path):
    run = make_run(tmp_path / "a")
    (run / "metrics.jsonl").rename(run / "run.json")
    assert "Steps 0 of 50 Curves No metrics yet." in words(render(run))


def test_what_is_no_run_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("some: settings")
    for runs, message in [([tmp_path], "no metrics.jsonl"), ([tmp_path / "x"], "x is not a folder"), ([], "1 to 10")]:
        with pytest.raises(UserError, match=message):
            write_page(runs, tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("name", ["", "metrics.jsonl", "config.yaml/report.html"])
def test_a_bad_output_is_refused_and_harms_nothing(tmp_path, name):
    run = make_run(tmp_path / "a", [{"step": 0}])
    with pytest.raises(UserError, match=re.escape(f"output={run / name}")):
        write_page([run], run / name)
    assert (run / "metrics.jsonl").read_text() == '{"step": 0}\n'


def test_a_failed_write_keeps_the_old_page(tmp_path, monkeypatch):
    def full(path):
        raise OSError(28, "No space left on device")

    run = make_run(tmp_path / "a")
    (tmp_path / "old.html").write_text("old")
    monkeypatch.setattr("nemo_rl.storage.sync", full)
    with pytest.raises(UserError, match=r"old\.html: No space left"):
        write_page([run], tmp_path / "old.html")
    assert (tmp_path / "old.html").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["a", "old.html"]


def test_a_page_needs_neither_torch_nor_pyplot(tmp_path):
    run = make_run(tmp_path / "a", [{"step": 1, "train/loss": 1}])
    code = (
        "import pathlib, sys; from nemo_rl.page import write_page; early = 'matplotlib' in sys.modules;"
        "run = pathlib.Path(sys.argv[1]); write_page([run], run / 'report.html');"
        "print(early, {'torch', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, run], text=True) == "False set()\n"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The address of a page full of hostile text, and the paths that its server has been asked for."""
    home, asked = tmp_path_factory.mktemp("page"), []
    rows = [{"step": step, "train/loss": 1 / (step + 1), METRIC: step, "time/step": 1} for step in range(5)]
    completions = {0: [completion(text, text) for text in [*MARKUP, *UNSEEN, "long" * 300]]}
    runs = [make_run(home / name, rows, completions, model={"path": name + MARKUP[1]}) for name in (NAME, "b\u202e")]
    write_page(runs, home / "report.html")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *args):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=home)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/report.html", asked
        server.shutdown()


@pytest.fixture(scope="module")
def browser(served):
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and chromedriver):
        pytest.skip("needs chromium and chromedriver on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    off = ["gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"]
    flags = ["--headless", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in [*flags, *(f"--disable-{name}" for name in off), *(["--no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:
        driver.get(served[0])
        driver.execute_script("document.querySelectorAll('details').forEach(part => part.open = true)")
        yield driver


def each(browser, selector, expression="node.innerText"):
    return browser.execute_script(
        f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})", selector
    )


def test_hostile_text_is_shown_as_text(browser):
    texts = [*MARKUP, *UNSEEN.values(), "long" * 300]
    assert each(browser, ".asked .text") == texts
    assert each(browser, ".completion .text") == [text for text in texts for _ in range(2)]
    assert each(browser, ".run h3") == [NAME, "b⟨U+202E⟩"]
    assert METRIC in each(browser, "figcaption b")
    assert browser.title == f"{NAME}, b⟨U+202E⟩ · nemo-rl"
    assert each(browser, "script, img, iframe, u, [onload], [onerror]") == []


def test_the_page_asks_for_nothing_and_its_policy_stops_scripts(browser, served):
    address, asked = served
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    assert [request["request"]["url"] for request in sent if request["documentURL"] == address] == [address]
    assert asked == ["/report.html"]
    assert browser.get_log("browser") == []  # a request that the policy blocked would be logged here
    inject = """const script = document.createElement('script');
        script.textContent = 'window.ran = true'; document.body.append(script); script.remove(); return window.ran"""
    assert browser.execute_script(inject) is None


@pytest.mark.parametrize("width", [360, 1280])
def test_charts_have_a_size_and_the_page_fits(browser, width):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    charts, curves = (each(browser, part, "node.getBoundingClientRect()") for part in ("svg", "svg .curve-1"))
    assert len(charts) == len(curves) == 3
    assert all(250 < box["width"] < width and box["height"] > 140 for box in charts)
    assert all(box["width"] > 180 for box in curves)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
