import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from gaudi_spec.decoding.request import Completion
from tests.web.rig import receive, serving, until

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

TEXT = "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 4000}


def test_among_32_clients_each_valid_request_gets_the_text_that_it_gets_alone(load_pair, alone):
    def client(number):
        chance, answers = random.Random(number), []
        for turn in range(4):
            prompt = "The quick brown fox jumps over the lazy dog. "[: chance.randrange(1, 45)] * chance.randrange(1, 4)
            fields = {"temperature": chance.choice([0, 0.7, 1.3]), "top_p": chance.choice([0.8, 1]), "seed": number}
            length = chance.randrange(1, 30)
            match (number + turn) % 4:
                case 0:
                    text = api.text(prompt, max_tokens=length, **fields).choices[0].text
                case 1:
                    chunks = api.text(prompt, max_tokens=length, stream=True, **fields)
                    text = "".join(chunk.choices[0].text for chunk in chunks)
                case 2:
                    with api.text(prompt, max_tokens=200, stream=True, extra_body={"ignore_eos": True}) as chunks:
                        next(chunks)
                    continue
                case 3:
                    assert api.ask(TEXT, chance.choice([b'{"prompt": ', {"prompt": [999]}, {"top_p": 2}]))[0] == 400
                    api.send(TEXT, b"{", content_length="100").close()
                    continue
            answers.append((text, prompt, fields | {"max_new_tokens": length}))
        return answers

    with serving(load_pair(), rows=8) as api, ThreadPoolExecutor(32) as pool:
        answers = [answer for own in pool.map(client, range(32)) for answer in own]
        until(lambda: api.metric("sequences_running") == 0)
        assert api.metric('sequences_total{outcome="cancelled"}') > 0
        assert api.metric('responses_total{status="500"}') == 0
    assert len(answers) == 64
    for text, prompt, settings in answers:
        assert text == alone(prompt, do_sample=True, **settings).text


def test_concurrent_requests_share_steps(toy):
    with serving(toy, rows=3) as api:
        toy.valve.allow(0)
        connections = [api.send(TEXT, {"prompt": prompt, "max_tokens": 30}) for prompt in "abc"]
        until(lambda: api.metric("sequences_running") == 3)
        toy.valve.allow()
        assert [receive(connection)[0] for connection in connections] == [200] * 3
    assert max(map(len, toy.target.steps)) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_row_or_its_place_in_the_queue(toy, stream):
    def one_more_step_then(condition):
        toy.valve.allow(1)
        return condition

    with serving(toy, rows=1, max_queue=1) as api:
        toy.valve.allow(1)
        running = api.send(TEXT, LONG | {"stream": stream})
        until(lambda: api.metric("sequences_running") == 1)
        waiting = api.send(TEXT, LONG | {"stream": stream})
        until(lambda: api.metric("sequences_waiting") == 1)
        with pytest.raises(openai.RateLimitError) as refusal:
            api.text(stream=stream)
        assert refusal.value.response.headers["retry-after"] == "1"

        for left, connection in enumerate([waiting, running], 1):
            connection.close()
            until(lambda: one_more_step_then(api.metric('sequences_total{outcome="cancelled"}') == left))  # noqa: B023
        toy.valve.allow()
        assert api.text().usage.completion_tokens == 16


def test_nothing_of_a_request_outlives_it(toy):
    def kept():
        gc.collect()
        return sum(type(thing) is Completion for thing in gc.get_objects())

    with serving(toy, rows=2) as api:
        before = kept()
        for number in range(30):
            assert api.ask(TEXT, {"prompt": str(number), "max_tokens": 3, "stream": number % 2 == 0})[0] == 200
            with api.text(max_tokens=4000, stream=True) as chunks:
                next(chunks)
        until(lambda: api.metric("sequences_running") == 0)
        assert kept() <= before + 4  # those of the latest round
