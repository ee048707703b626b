import shutil

import numpy as np
import pytest

from gaudi_spec.bench.timing import Stopwatch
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
def page(engine):
    pytest.importorskip("gradio")
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("the page's tests need chromium on PATH")
    from gaudi_spec.web.demo.page import build_demo

    with (
        Running(lambda listener: build_demo(engine, ("<b>target</b>", "small"), 2048, listener)) as demo,
        playwright.sync_playwright() as driver,
    ):
        page = driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS).new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.goto(demo.url)
        yield page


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


def test_stop_ends_a_run_and_a_bad_prompt_gets_a_message(page, engine):
    engine.valve.allow(5)
    compare(page, "Endless", length=1024)
    page.locator("#plain .panel.running").wait_for()
    page.get_by_role("button", name="Stop").click()
    until(lambda: engine.valve.allow(1) or page.locator(".verdict.stopped").count())
    engine.valve.allow()
    assert texts(page)[0] and not texts(page)[1]

    page.get_by_role("textbox", name="Prompt").fill("")
    page.get_by_role("button", name="Compare").click()
    page.get_by_role("alert").filter(has_text="The prompt is empty").wait_for()


def test_an_example_fills_the_prompt_and_nothing_comes_from_another_host(page):
    page.get_by_role("button", name="Explain").click()
    until(lambda: "sky" in page.get_by_role("textbox", name="Prompt").input_value())
    assert page.requested
    assert [url for url in page.requested if not url.startswith((page.url, "data:", "blob:"))] == []
    assert page.evaluate("window.gradio_config.analytics_enabled") is False


def test_texts_that_differ_are_reported_with_the_place(toy):
    comparison = Comparison(toy.prompts.request("a", Settings(max_new_tokens=6)))
    ids = toy.generate("a", max_new_tokens=6).token_ids
    for side, seconds, banned in ((comparison.plain, 3, []), (comparison.assisted, 2, [ids[2:4]])):
        side.stopwatch = Stopwatch(clock=iter([0, *[seconds] * 6]).__next__)
        for token in toy.stream("a", max_new_tokens=6, bad_words_ids=banned):
            side.stopwatch.add(0, token)
            side.tokens.append(token)
    comparison.over = True
    verdict = views.board(comparison, toy.tokenizer)[0]
    assert "differ from token 4 on" in verdict and "1.50" in verdict
