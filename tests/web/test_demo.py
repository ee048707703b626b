import re
import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from gaudi_spec.cli import main
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.web.demo import views
from gaudi_spec.web.demo.comparison import Comparison
from tests.support.tiny import VOCAB_SIZE, tiny_tokenizer
from tests.support.toy import ToyRunner, table, toy_engine
from tests.web.rig import PATIENCE, Running, Valve, until

TOKENIZER = tiny_tokenizer()
MARKUP = "<img src=x onerror='window.ran=1'><script>window.ran=1</script> &amp; **a** ${window.ran=1} {{7}}"
ANSWER = f"Here it is:\n\n  {MARKUP}\nThat was all."
CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


class Reciter(ToyRunner):
    """Answers MARKUP with ANSWER, but for every `slip`-th token. Any other prompt gets the table's endless text."""

    def __init__(self, slip=10**9):
        super().__init__(table(VOCAB_SIZE))
        self.logits[:, 0] = -100
        self.prompt, self.slip = TOKENIZER.encode(MARKUP), slip
        self.script = [*self.prompt, *TOKENIZER.encode(ANSWER), 0]

    def next_logits(self, ids):
        if ids[: len(self.prompt)] != self.prompt or len(ids) >= len(self.script) or len(ids) % self.slip == 0:
            return super().next_logits(ids)
        return 100 * np.eye(VOCAB_SIZE, dtype=np.float32)[self.script[len(ids)]]


@pytest.fixture(scope="module")
def engine():
    engine = toy_engine(Reciter(), Reciter(slip=5), TOKENIZER, eos=(0,))
    engine.valve = Valve(engine.target)
    return engine


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("gradio")
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("the page's tests need chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


def visit(browser, url):
    page = browser.new_page()
    page.set_default_timeout(PATIENCE * 1000)
    page.requested = []
    page.on("request", lambda request: page.requested.append(request.url))
    page.goto(url)
    return page


@pytest.fixture(scope="module")
def page(browser, engine):
    from gaudi_spec.web.demo.page import build_demo

    with Running(lambda listener: build_demo(engine, ("<b>target</b>", "small"), 2048, listener)) as demo:
        page = visit(browser, demo.url)
        page.demo = demo
        yield page
        page.close()


@pytest.fixture(autouse=True)
def _open_valve(engine):
    yield
    engine.valve.allow()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def ask(page, prompt):
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    press(page, "Compare")


def verdict(page, text):
    found = page.locator(".verdict", has_text=text)
    found.wait_for()
    return found


def compare(page, prompt, *, chat=False, drafts="3", length=300, temperature=0, top_p=1, seed=27, stop=""):
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    page.get_by_label("Chat template").set_checked(chat)
    for name, value in (("Length", length), ("Temperature", temperature), ("Top-p", top_p), ("Seed", seed)):
        page.get_by_role("spinbutton", name=name).fill(str(value))
    page.get_by_label("Stop text").fill(stop)
    page.get_by_label("Draft length").click()
    page.get_by_role("option", name=drafts, exact=True).click()
    page.get_by_role("button", name="Compare").click()


def texts(page):
    return [page.locator(f"#{side} .text").text_content() for side in ("plain", "assisted")]


def test_both_results_show_with_their_origins_and_markup_stays_text(page, engine):
    engine.valve.allow(20)
    compare(page, MARKUP)
    page.locator("#plain .panel.running", has_text="Here it").wait_for()
    assert page.locator("#assisted .state").text_content() == "waiting"
    engine.valve.allow()
    page.locator(".verdict.final", has_text="The texts are identical").wait_for()

    assert texts(page) == [ANSWER, ANSWER]
    assert page.evaluate("window.ran") is None
    assert page.locator(".view img, .view script, .masthead b").count() == 0
    assert "<b>target</b>" in page.locator(".masthead").text_content()

    def figure(selector):
        return float(page.locator(selector).text_content().rstrip("\N{MULTIPLICATION SIGN}"))

    tokens = len(TOKENIZER.encode(ANSWER)) + 1
    assert figure("#plain .count") == figure("#plain .steps") == figure("#assisted .count") == tokens
    assert figure("#assisted .steps") < tokens / 2
    assert figure(".speedup") == pytest.approx(figure("#assisted .speed") / figure("#plain .speed"), rel=0.05, abs=0.01)
    origins = ("assistant", "lookup", "target")
    assert sum(figure(f"#assisted .key.{origin}") for origin in origins) == tokens
    colour = "element => getComputedStyle(element).backgroundColor"
    colours = [page.locator(f"#assisted .text .{origin}").first.evaluate(colour) for origin in origins]
    assert colours == [page.locator(f"#assisted .key.{origin}").evaluate(colour) for origin in origins]
    assert len(set(colours)) == 3


def test_the_controls_take_effect(page, engine):
    settings = {"do_sample": True, "temperature": 0.8, "top_p": 0.5, "seed": 4, "max_new_tokens": 30}
    whole = engine.generate("Hello", chat=True, **settings).text
    stop = next(character for character in reversed(whole) if character.isascii() and character.isalpha())
    compare(page, "Hello", chat=True, drafts="auto", length=30, temperature=0.8, top_p=0.5, seed=4, stop=stop)
    until(lambda: texts(page) == [whole[: whole.index(stop)]] * 2)
    page.locator(".verdict.final").wait_for()
    assert whole.index(stop) > 0


def test_stop_acts_within_a_prompt_and_the_next_one_is_answered(page, engine, monkeypatch):
    starts, step = [], engine.valve._step
    monkeypatch.setattr(engine.valve, "_step", lambda windows: starts.append(windows[0].start) or step(windows))
    engine.valve.allow(1)
    compare(page, "x" * 300)
    verdict(page, "reading the prompt's 300 tokens")
    press(page, "Stop")
    verdict(page, "Stopped")  # while the runner is still held in its second step
    ask(page, MARKUP)
    verdict(page, "Plain decoding")
    engine.valve.allow()
    verdict(page, "identical")
    assert texts(page) == [ANSWER, ANSWER] and starts.index(0, 1) == 2


def test_compare_during_a_run_replaces_it(page, engine):
    engine.valve.allow(5)
    compare(page, "Endless", length=1024)
    verdict(page, "5 of up to 1024 tokens")
    ask(page, MARKUP)
    verdict(page, "reading the prompt")
    engine.valve.allow(12)
    page.locator("#plain .text", has_text="He").wait_for()
    ask(page, "")
    verdict(page, "The prompt is empty")
    page.wait_for_timeout(500)  # for the last word of the run that it replaced
    assert "empty" in page.get_by_role("alert").text_content() and texts(page) == ["", ""]


def test_an_example_and_compare_at_once_give_the_examples_answer(page, engine):
    compare(page, MARKUP, length=8)
    verdict(page, "cut at 8 tokens")
    page.evaluate(
        """async () => {
            for (const name of ["Explain", "Compare"]) {
                [...document.querySelectorAll("button")].find(one => one.textContent.trim() === name).click();
                await new Promise(requestAnimationFrame);
            }
        }"""
    )
    until(lambda: not texts(page)[0].startswith("He") and page.locator(".verdict.final").count())
    prompt = page.get_by_role("textbox", name="Prompt").input_value()
    assert "sky" in prompt and texts(page)[0] == engine.generate(prompt, max_new_tokens=8).text.replace("\r", "\n")


def test_on_a_phone_the_advice_and_both_answers_come_into_view(page):
    size = page.viewport_size
    page.set_viewport_size({"width": 390, "height": 720})
    page.evaluate("scrollTo(0, 0)")
    ask(page, "x" * 3000)
    advice = verdict(page, "no room for an answer in the context of 2,048 tokens")
    assert re.findall(r"--\w+", advice.text_content()) == ["--max_context"]
    until(lambda: (box := advice.bounding_box())["y"] >= 0 and box["y"] + box["height"] <= 720)
    compare(page, MARKUP)
    verdict(page, "identical")
    boxes = [page.locator(f"#{side} .scroller").bounding_box() for side in ("plain", "assisted")]
    assert all(box["y"] >= 0 and box["y"] + box["height"] <= 720 for box in boxes)
    page.set_viewport_size(size)


def test_texts_that_differ_are_reported_with_the_place(page, engine, monkeypatch):
    step, slot = engine.valve._step, len(TOKENIZER.encode(MARKUP)) + 2

    def rounding_otherwise(windows):  # in a window with drafts, at the fourth new token
        logits, (window,) = step(windows), windows
        if window.drafts and window.start <= slot < window.end:
            logits[slot - window.start, 40] = 1000
        return logits

    monkeypatch.setattr(engine.valve, "_step", rounding_otherwise)
    compare(page, MARKUP, length=12)
    assert "identical" not in verdict(page, "The texts differ from token 4 on").text_content()
    plain, assisted = texts(page)
    assert ANSWER.startswith(plain) and assisted != plain


def test_a_short_or_empty_answer_has_its_true_cause(page):
    compare(page, "x" * 2040)
    assert (
        "length limit" not in verdict(page, "cut at 8 tokens. The prompt takes the rest of the context").text_content()
    )
    compare(page, MARKUP, stop="He")
    assert "identical" not in verdict(page, "begins with the stop text").text_content()


def test_the_controls_outlive_a_reload_and_the_longest_length_can_be_read(page):
    compare(page, " \n ", length=1024, temperature=0.5, stop="end", drafts="2")
    verdict(page, "The prompt is empty")
    page.reload()  # as Gradio does once a lost connection is back
    until(lambda: page.get_by_label("Stop text").input_value() == "end")
    fields = [page.get_by_role("spinbutton", name=name) for name in ("Length", "Temperature")]
    fields += [page.get_by_role("textbox", name="Prompt"), page.get_by_label("Draft length")]
    assert [field.input_value() for field in fields] == ["1024", "0.5", " \n ", "2"]
    most, block = (one.bounding_box() for one in (page.get_by_text("1024"), page.locator(".sliders .block").first))
    assert most["x"] + most["width"] <= block["x"] + block["width"]
    assert fields[0].evaluate("field => field.scrollWidth <= field.clientWidth")


def test_a_random_seed_is_shown_and_gives_the_text_again(page):
    compare(page, "Hello", length=9, temperature=1, seed="")
    seed = re.search(r"seed was (\d+)", verdict(page, "The random seed").text_content())[1]
    first = texts(page)
    compare(page, "Hello", length=9, temperature=1, seed=seed)
    page.locator(".verdict.final:not(:has(.seed))").wait_for()
    assert texts(page) == first


def test_nothing_comes_from_another_host(page):
    assert page.requested
    assert [url for url in page.requested if not url.startswith((page.url, "data:", "blob:"))] == []
    assert page.evaluate("window.gradio_config.analytics_enabled") is False


def test_a_second_visitor_is_told_to_wait_and_ctrl_c_is_quiet(browser, page, engine, caplog, capfd):
    """The last test of the page, since it ends the server."""
    engine.valve.allow(3)
    compare(page, "Endless", length=1024)
    verdict(page, "3 of up to 1024")
    second = visit(browser, page.url)
    ask(second, "Hello")
    verdict(second, "Waiting for another visitor's comparison")
    page.demo.service.drain()
    verdict(second, "Stopped")
    engine.valve.allow()
    page.demo.join(PATIENCE)
    assert page.demo.error is None and not any(thread.name == "http" for thread in threading.enumerate())
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
    assert "Traceback" not in capfd.readouterr().err


def test_text_held_back_for_a_stop_keeps_its_own_tokens_colour(engine):
    def panel(stop):
        settings = Settings(max_new_tokens=300, num_assistant_tokens=3, stop=stop)
        comparison = Comparison(engine.prompts.request(MARKUP, settings))
        engine.reset()
        comparison.assisted.tokens = list(engine.run([comparison.assisted.request]))
        return re.search(r'<div class="text".*?</div>', views.board(comparison, TOKENIZER)[2], re.DOTALL)[0]

    assert panel(stop=[ANSWER[:40] + "!"]) == panel(stop=[])
    assert panel(stop=["was all"]).endswith("</span></div>") and "was" not in panel(stop=["was all"])


def test_an_assistant_that_was_found_is_labelled_with_its_own_name(tiny_target, tiny_assistant, monkeypatch):
    build_demo = Mock()
    monkeypatch.setattr("gaudi_spec.web.demo.page.build_demo", build_demo)
    monkeypatch.setattr("gaudi_spec.loading.assistants.find_sibling", lambda _: tiny_assistant)
    assert main(["demo", "--model_name_or_path", tiny_target, "--assistant_model", "auto", "--port", "0"]) == 0
    assert build_demo.call_args.args[1] == (Path(tiny_target).name, Path(tiny_assistant).name)
