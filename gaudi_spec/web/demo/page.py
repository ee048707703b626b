"""The page's controls and their layout."""

from __future__ import annotations

import json
import os
import socket
from dataclasses import replace
from typing import TYPE_CHECKING

import gradio as gr
from fastapi import FastAPI

from gaudi_spec.engine.engine import Engine
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.runners.base import MAX_DRAFTS
from gaudi_spec.web.demo import views
from gaudi_spec.web.demo.actions import Actions
from gaudi_spec.web.demo.comparison import Worker
from gaudi_spec.web.service import Service

if TYPE_CHECKING:
    from gaudi_spec.engine.base import BaseEngine

# On a phone, the controls fill the screen.
_SHOW_BOARD = "() => document.getElementById('board').scrollIntoView({block: 'nearest'})"
_EXAMPLES = {
    "Write code": "Write a Python function that merges two sorted lists.",
    "Edit code": (
        "Add type hints to this function. Reply with the code only.\n\n"
        "def count_words(lines, stop_words):\n    counts = {}\n    for line in lines:\n"
        "        for word in line.lower().split():\n            if word not in stop_words:\n"
        "                counts[word] = counts.get(word, 0) + 1\n    return counts"
    ),
    "Reason": "A train covers 180 km in 2.5 hours. How far does it go in 4 hours at that speed? Work step by step.",
    "Explain": "Explain in one paragraph why the sky is blue.",
    "Tell a story": "Write a short story about a lighthouse keeper who receives an unexpected letter.",
}


def build_demo(engine: BaseEngine, names: tuple[str, str | None], max_context: int, listener: socket.socket) -> Service:
    """`names` are the target's and the assistant's, for the heading."""
    prompts = replace(engine.prompts, max_context=min(engine.prompts.max_context, max_context))
    worker = Worker(engine, prompts.max_context)
    descriptions = zip(engine.descriptions.items(), names, strict=False)
    models = [(role, name or "", description) for (role, description), name in descriptions]
    model_context = (engine.target if isinstance(engine, Engine) else engine.prompts).max_context
    # The fonts are the system's or come with Gradio: the page loads nothing from another host.
    theme = gr.themes.Default(
        primary_hue="blue",
        neutral_hue="slate",
        font=[gr.themes.Font("Inter"), "system-ui", "sans-serif"],
        font_mono=[gr.themes.LocalFont("IBM Plex Mono"), "ui-monospace", "monospace"],
    ).set(body_text_color_subdued="*neutral_500", body_text_color_subdued_dark="*neutral_400")
    os.environ.setdefault("GRADIO_RUN_HISTORY", "False")  # newer releases would keep every prompt in the browser
    app = gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        _page(Actions(prompts, worker, model_context), prompts, models),
        path="",
        theme=theme,
        css=views.STYLE,
        footer_links=[],
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        max_file_size=1,  # the page takes no uploads
    )
    return Service(app, worker, listener, drain_seconds=0)


def _page(actions: Actions, prompts: PromptEncoder, models: list[tuple[str, str, str]]) -> gr.Blocks:
    def view(html: str, name: str) -> gr.HTML:
        return gr.HTML(html, elem_id=name, elem_classes="view", apply_default_css=False)

    longest, chat_model = min(prompts.max_context - 1, 1024), bool(prompts.tokenizer.chat_template)
    with gr.Blocks(title="gaudi-spec", analytics_enabled=False, fill_width=True) as page:
        view(views.header(models), "header")
        with gr.Row():
            with gr.Column():
                prompt = gr.Textbox(next(iter(_EXAMPLES.values())), label="Prompt", lines=2, max_lines=12)
                with gr.Row(elem_classes="examples"):
                    for label, text in _EXAMPLES.items():  # in the browser, so that a quick Compare finds the text
                        gr.Button(label, size="sm", min_width=0).click(
                            None, None, prompt, js=f"() => {json.dumps(text)}"
                        )
                with gr.Row():
                    compare = gr.Button("Compare", variant="primary", scale=3)
                    cancel = gr.Button("Stop", min_width=80)
            with gr.Column(), gr.Group():
                with gr.Row(elem_classes="sliders"):
                    length = gr.Slider(1, longest, min(160, longest), step=1, precision=0, label="Length", buttons=[])
                    temperature = gr.Slider(0, 2, 0, step=0.05, label="Temperature", buttons=[])
                    top_p = gr.Slider(0, 1, 1, step=0.01, label="Top-p", buttons=[])
                with gr.Row():
                    drafts = gr.Dropdown(["auto", *map(str, range(1, MAX_DRAFTS + 1))], label="Draft length")
                    seed = gr.Number(27, label="Seed", precision=0, placeholder="random")
                    stop = gr.Textbox(label="Stop text", placeholder="\\n is a new line", max_lines=1)
                chat = gr.Checkbox(chat_model, label="Chat template", interactive=chat_model)
        blank = views.blank_board()
        with gr.Column(elem_id="board"):
            verdict = view(blank[0], "verdict")
            with gr.Row():
                panels = [view(blank[1], "plain"), view(blank[2], "assisted")]

        presses = [compare.click, prompt.submit]
        gr.on(presses, None, js=_SHOW_BOARD)
        controls = [prompt, length, drafts, temperature, top_p, seed, chat, stop]
        _keep_in_the_tab(page, controls, f"controls {longest} {chat_model}")
        quiet = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}
        gr.on(presses, actions.compare, controls, trigger_mode="multiple", **quiet).then(
            actions.watch, None, [verdict, *panels], trigger_mode="always_last", **quiet
        )
        cancel.click(actions.cancel, trigger_mode="multiple", **quiet)
        page.unload(actions.leave)
    return page.queue(max_size=16)


def _keep_in_the_tab(page: gr.Blocks, controls: list[gr.Component], key: str) -> None:
    """Gradio reloads the page after a lost connection. The key keeps out values that another model's page allowed."""
    save = f"(...values) => {{ if (window.restored) sessionStorage.setItem('{key}', JSON.stringify(values)) }}"
    restore = (
        f"(...values) => {{ window.restored = true; return JSON.parse(sessionStorage.getItem('{key}')) ?? values }}"
    )
    gr.on([control.change for control in controls], None, controls, js=save)
    page.load(None, controls, controls, js=restore)
