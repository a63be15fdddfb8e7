"""The real `openai` client, against `litlora.serve` on a loopback port."""

import contextlib
import json
import queue
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import openai
import pytest
import uvicorn
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import litlora
from litlora.chat_format.tokenizer import Tokenizer
from litlora.generation.engine import Engine
from litlora.generation.slots import Slots
from tests import tiny
from tests.data.stand_ins import shared
from tests.inference.conftest import peft_adapters  # noqa: F401

EXACT = {"accelerator": "cpu", "precision": "32-true"}
ASKED = {"model": "first", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}


@contextlib.contextmanager
def serving(folder, key="none", **options):
    started, run = queue.Queue(), uvicorn.Server.run

    def announce(server, sockets):
        started.put((server, sockets[0].getsockname()))
        run(server, sockets)

    with ThreadPoolExecutor(1) as thread:
        with mock.patch.object(uvicorn.Server, "run", announce):
            served = thread.submit(litlora.serve, folder, port=0, **EXACT, **options)
            served.add_done_callback(started.put)
            first = started.get()
            server, (host, port) = served.result() if first is served else first
        try:
            assert host == "127.0.0.1"
            with openai.OpenAI(base_url=f"http://{host}:{port}/v1", api_key=key, max_retries=0, timeout=100) as client:
                client.server = server
                yield client
        finally:
            server.should_exit = True


@pytest.fixture(scope="module")
def client(peft_adapters):  # noqa: F811
    with serving(peft_adapters[0][0], name="first", adapters=f"second={peft_adapters[1][0]}", max_body_mib=0.5) as each:
        yield each


def post(client, body, path="chat/completions", **headers):
    content = json.dumps(body) if isinstance(body, dict) else body
    headers = {"content-type": "application/json"} | headers
    return httpx.post(f"{client.base_url}{path}", content=content, headers=headers, timeout=100, trust_env=False)


def said(client, **changes):
    return client.chat.completions.create(**ASKED | changes).choices[0].message.content


def streamed(client, **changes):
    chunks = client.chat.completions.create(**ASKED | changes, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_each_model_answers_as_generate_does(client, peft_adapters, untied_qwen):  # noqa: F811
    folders = {"first": peft_adapters[0][0], "second": peft_adapters[1][0], "base": untied_qwen}
    assert [model.id for model in client.models.list()] == list(folders) and client.models.retrieve("base").id == "base"
    expected = [
        litlora.generate(each, prompt="Hi", max_new_tokens=8, **EXACT)[0]["answer"] for each in folders.values()
    ]
    assert [said(client, model=name) for name in folders] == [streamed(client, model=n) for n in folders] == expected
    assert len(set(expected)) == 3


@pytest.mark.slow
def test_32_clients_at_once_get_what_they_would_alone(client, monkeypatch):
    def ask(n):
        sampling = {
            "temperature": n % 2,
            "seed": n,
            "max_tokens": 3 + n % 9,
            "model": ("first", "second", "base")[n % 3],
        }
        return (said, streamed)[n % 4 < 2](client, messages=[{"role": "user", "content": "ab" * n + "?"}], **sampling)

    alone, step, most = list(map(ask, range(32))), Engine.step, [0]

    def step_once_all_have_come(engine):
        most[0] = max(most[0], engine.unfinished)
        step(engine) if most[0] == 32 else time.sleep(0.01)

    monkeypatch.setattr(Engine, "step", step_once_all_have_come)
    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(ask, range(32))) == alone


def test_replies_follow_the_schema(client):
    asked = ASKED | {"n": 2, "temperature": 1, "seed": -3, "logprobs": True, "top_logprobs": 2, "presence_penalty": 0}
    asked |= {"user": "a label"}
    whole = ChatCompletion.model_validate(post(client, asked).json())
    assert whole.usage.prompt_tokens == len("user\nHiassistant\n") + 3 and whole.usage.completion_tokens == 16
    assert [choice.finish_reason for choice in whole.choices] == ["length"] * 2
    *events, done, _ = post(client, asked | {"stream": True, "stream_options": {"include_usage": True}}).text.split(
        "\n\n"
    )
    *chunks, last = (ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events)
    assert done == "data: [DONE]" and last.usage == whole.usage and not last.choices
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        values = [entry.logprob for each in own if each.logprobs for entry in each.logprobs.content]
        assert values == pytest.approx([entry.logprob for entry in choice.logprobs.content], abs=1e-4)
        assert len(values) == 8 and len(choice.logprobs.content[0].top_logprobs) == 2
        assert own[0].delta.role == "assistant" and own[-1].finish_reason == "length"
    assert whole.choices[0].message != whole.choices[1].message


def test_completions_continue_text_or_tokens(client, peft_adapters):  # noqa: F811
    llm, asked = litlora.load(peft_adapters[0][0], **EXACT), {"model": "first", "temperature": 0}
    text = "<|start|>user\nHi<|end|><|start|>assistant\n"
    expected = llm.generate("Hi", 16)
    whole = Completion.model_validate(
        post(client, asked | {"prompt": ["a", text], "logprobs": 1}, "completions").json()
    )
    assert whole.choices[1].text == expected and whole.choices[1].logprobs.text_offset[0] == len(text)
    chunks = client.completions.create(**asked, prompt=llm.tokenizer.encode(text), stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    (cut,) = client.completions.create(**asked, prompt=text, stop=expected[5:8]).choices
    assert (cut.text, cut.finish_reason) == (expected.partition(expected[5:8])[0], "stop")


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (ASKED | {"frequency_penalty": 0.5}, 400, "does not implement 'frequency_penalty'"),
        (ASKED | {"response_format": {"type": "json_object"}}, 400, "does not implement 'response_format'"),
        (ASKED | {"tool_choice": "required"}, 400, "'auto' or 'none'"),
        (ASKED | {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, 400, "strict"),
        (ASKED | {"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "no place for tools"),
        (ASKED | {"reasoning_effort": "low"}, 400, "template has no reasoning_effort"),
        (ASKED | {"n": 129}, 400, "128"),
        (ASKED | {"temperature": float("nan")}, 400, "temperature"),
        (ASKED | {"stop": ""}, 400, "stop"),
        (ASKED | {"max_tokens": 250}, 400, "the context is 256"),
        (ASKED | {"messages": [{"role": "user", "content": "a" * 300_000}]}, 400, "context of 256"),
        (ASKED | {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Unicode"),
        (ASKED | {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, 400, "image"),
        (ASKED | {"model": "."}, 404, "no model '.'"),
        ({"model": "first", "prompt": [263]}, 400, "token that the model lacks"),
        ({"model": "first", "prompt": []}, 400, "empty"),
        ("{", 400, "not valid JSON"),
        (b"\xff\xfe\xfd", 400, "not valid JSON"),
        ('{"a":' + "[" * 70 + "]" * 70 + "}", 400, "nested"),
        ("[" * 200_000, 400, "nested"),
        (" " * 600_000, 413, "larger than"),
        (iter([b" " * 300_000] * 2), 413, "larger than"),
    ],
    ids=lambda value: str(value) if isinstance(value, int) else "",
)
def test_a_request_is_refused(client, body, status, message):
    response = post(client, body, "completions" if isinstance(body, dict) and "prompt" in body else "chat/completions")
    error = response.json()["error"]
    assert response.status_code == status and message in error["message"] and {"type", "param", "code"} < set(error)


def test_a_web_page_cannot_use_a_server_without_a_key(client):
    for headers in ({"origin": "https://example.org"}, {"origin": "null"}, {"host": "localhost.example.org:8000"}):
        assert post(client, ASKED, **headers).status_code == 403
    assert post(client, ASKED, **{"content-type": "text/plain"}).status_code == 415
    assert [post(client, ASKED, host=host).status_code for host in ("localhost:1", "[::1]:8000")] == [200, 200]
    assert "This server has" in post(client, ASKED, "responses").json()["error"]["message"]


def test_a_key_is_required_and_never_shown(tied_llama, monkeypatch, capfd):
    monkeypatch.setenv("LITLORA_API_KEY", "s3cret")
    with serving(tied_llama, "s3cret", name="first") as client:
        assert said(client)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="s3cre").models.list()
        assert post(client, ASKED, "chat/completions?key=s3cret").status_code == 401
    assert "s3cre" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_slot(tied_llama, stream, monkeypatch):
    engines = []
    with serving(tied_llama, name="first", batch_size=1, max_queue=0) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "step", lambda engine: engines.append(engine) or time.sleep(0.01))
            body = json.dumps(ASKED | {"stream": stream})
            head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
            with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
                connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
                eventually(lambda: engines)
                with pytest.raises(openai.RateLimitError):
                    said(client)
            eventually(lambda: not engines[0].unfinished)
        assert said(client)
        with pytest.raises(openai.BadRequestError, match="1 answers at a time"):
            said(client, n=2)


def test_stopping_the_server_ends_each_answer_with_an_error_and_no_traceback(tied_llama, monkeypatch, capfd):
    engines = []
    monkeypatch.setattr(Engine, "step", lambda engine: engines.append(engine) or time.sleep(0.01))
    with serving(tied_llama, name="first") as client, ThreadPoolExecutor(2) as threads:
        answers = [threads.submit(ask, client) for ask in (said, streamed)]
        eventually(lambda: engines and engines[0].unfinished == 2)
        client.server.should_exit = True
        assert all("is shutting down" in str(answer.exception()) for answer in answers)
    assert "Traceback" not in capfd.readouterr().err


def test_the_bytes_of_tokens_join_to_the_answer_also_where_they_split_a_character(client, untied_qwen, monkeypatch):
    text = "\u00e9 \u20ac\u00ad\U0001f600"
    tokens = iter(Tokenizer.from_folder(untied_qwen).encode(text))
    monkeypatch.setattr("litlora.generation.engine.sample", lambda *_: [next(tokens)])
    (choice,) = client.chat.completions.create(**ASKED | {"max_tokens": len(text.encode())}, logprobs=True).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == text.encode()
    assert choice.message.content == text


def test_a_request_that_fails_stops_nothing_else(client, monkeypatch):
    expected, run = said(client), Slots._run

    def fail_on_tildes(slots, batch, *others):
        if (batch.tokens == 93).sum() > 3:
            raise RuntimeError("a detail for the log")
        return run(slots, batch, *others)

    monkeypatch.setattr(Slots, "_run", fail_on_tildes)
    for ask in (said, streamed):
        with pytest.raises(openai.APIError, match="Its log says why"):
            ask(client, messages=[{"role": "user", "content": "~" * 9}])
    assert said(client) == expected


def test_wrong_options_are_refused_before_any_weights_load(client, peft_adapters, monkeypatch):  # noqa: F811
    monkeypatch.setattr("litlora.commands.load.LLM", pytest.fail)
    monkeypatch.delenv("LITLORA_API_KEY", raising=False)
    for options, message in [
        ({"port": client.base_url.port}, "Can't listen"),
        ({"api_key": " "}, "key is empty"),
        ({"name": "base"}, "Two models"),
        ({"adapters": "out/sql"}, "NAME=RUN"),
        ({"adapters": "sql=absent"}, "not an adapter"),
        ({"max_context": 257}, "context is 256"),
    ]:
        with pytest.raises(litlora.InputError, match=message):
            litlora.serve(peft_adapters[0][0], **{"port": 0} | options)
    monkeypatch.setattr(socket, "create_server", pytest.fail)
    with pytest.raises(litlora.OptionError, match="needs a key"):
        litlora.serve(peft_adapters[0][0], host="0.0.0.0")


@pytest.mark.slow
def test_a_model_tuned_on_drone_commands_calls_tools(tmp_path):
    """Two rows with only the tools that they call, since the tiny model reads a byte at a time."""
    rows = [json.loads(line) for line in shared("data/drone_training.jsonl").read_text().splitlines()]
    by_tool = {row["messages"][-1]["tool_calls"][0]["function"]["name"]: row for row in rows}
    names = ["takeoff_drone", "return_to_home"]
    tools = [tool for tool in rows[0]["tools"] if tool["function"]["name"] in names]
    rows = [{"messages": by_tool[name]["messages"][1:], "tools": tools} for name in names]
    model = tiny.write_checkpoint(tmp_path / "model", hidden_size=64, num_hidden_layers=2, max_position_embeddings=1024)
    options = {"train.epochs": 80, "optimizer.lr": 0.01, "lora_head": True, "eval.samples": 0, "compile": False}
    data = {"path": tmp_path / "rows.json", "prompt_style": "plain", "val_split_fraction": 0}
    data["path"].write_text(json.dumps(rows))
    run = litlora.finetune_lora(model, data=data, out_dir=tmp_path / "drone", **options, **EXACT)
    with serving(run.out_dir) as client:
        for *messages, answer in (row["messages"] for row in rows):
            asked = {"model": "drone", "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 99}
            with client.chat.completions.stream(**asked) as stream:
                choices = [*client.chat.completions.create(**asked).choices, *stream.get_final_completion().choices]
            for choice in choices:
                (call,), expected = choice.message.tool_calls, answer["tool_calls"][0]["function"]
                assert (call.function.name, call.function.arguments) == (expected["name"], expected["arguments"])
                assert choice.finish_reason == "tool_calls" and not choice.message.content
        result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
        later = asked | {"messages": [*messages, choices[0].message, result], "max_tokens": 1}
        assert client.chat.completions.create(**later).usage.completion_tokens == 1
