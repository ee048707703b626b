"""GGUF files as users name them, on each runner, and damaged."""

import hashlib
import json
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFReader

import gaudi_spec
from gaudi_spec.errors import InputError
from gaudi_spec.models.checkpoint import drafters_beside, load_tokenizer, open_checkpoint
from gaudi_spec.models.gguf import naming
from gaudi_spec.options import LoadOptions
from tests.cli.test_hub_errors import hub_at  # noqa: F401
from tests.support.gguf_files import contents, gguf_file, write
from tests.support.tiny import tiny_model

CHAT = [{"role": "user", "content": "The quick brown fox"}]
TRIALS = 150


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As a repository has them."""
    folder, model = tmp_path_factory.mktemp("gguf"), tiny_model()
    gguf_file(folder / "tiny-F32.gguf", model)
    gguf_file(folder / "tiny-Q4_0.gguf", model, Kind.Q4_0)
    (folder / "Q8_0").mkdir()
    gguf_file(folder / "Q8_0" / "tiny-Q8_0.gguf", model, Kind.Q8_0, split_max_tensors=9)
    (folder / "mmproj-F32.gguf").touch()
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    return folder


def answer(model, assistant=None, **options):
    with gaudi_spec.load(model, assistant, device="cpu", threads=1, **options) as engine:
        assert engine.prompts.eos_token_ids == (0,)
        return engine.generate(CHAT, max_new_tokens=24, ignore_eos=True, num_assistant_tokens=assistant and 3)


@pytest.mark.both_envs
@pytest.mark.parametrize("runner", ["native", "torch", "stock"])
def test_every_runner_gives_the_original_answer(folder, tiny_target, runner):
    assert answer(folder / "tiny-F32.gguf", runner=runner).token_ids == answer(tiny_target).token_ids


def test_a_quantized_target_keeps_its_answer_with_any_assistant(folder, tiny_assistant):
    plain = answer(f"{folder}:q4_0")
    for assistant in (f"{folder}:Q8_0", tiny_assistant, "self"):
        drafted = answer(f"{folder}:Q4_0", assistant)
        assert drafted.token_ids == plain.token_ids and drafted.accepted


def test_a_split_file_is_the_whole_one_and_needs_all_its_parts(folder, tmp_path, generate):
    whole = gguf_file(tmp_path / "sha256-0a1b", tiny_model(), Kind.Q8_0)  # as Ollama names it
    first, second, third = sorted(shutil.copytree(folder / "Q8_0", tmp_path / "parts").iterdir())
    assert answer(second).token_ids == answer(first.parent).token_ids == answer(whole).token_ids
    assert "is one of 3 parts" in generate("--model", shutil.copy(first, tmp_path / "renamed.gguf")).error
    shutil.copy(second, third)
    assert "do not belong together" in generate("--model", first).error
    third.unlink()
    assert f"lacks its part {third.name}" in generate("--model", first).error


def test_a_run_resumes_only_on_the_same_file(folder, tmp_path, generate):
    (prompts := tmp_path / "prompts.txt").write_text("a\nb\n")
    run = generate("--model", f"{folder}:Q4_0", "--prompt_file", prompts)
    assert run.code == 0 and "native runner (int4" in run.err
    again = ("--prompt_file", prompts, "--resume")
    assert generate("--model", folder / "tiny-Q4_0.gguf", *again, folder=run.folder).code == 0
    assert "Cannot resume" in generate("--model", f"{folder}:Q8_0", *again, folder=run.folder).error


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [(None, "m-Q4_K_M.gguf"), ("f16", "m.f16.gguf"), ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"), ("a-Q8_0.gguf", "a-Q8_0.gguf")],
)
def test_a_quant_names_one_file(quant, chosen):
    files = ["m-Q4_K_M.gguf", "m.f16.gguf", "m-bf16.gguf", "mmproj-f16.gguf", "m-UD-Q4_K_XL.gguf", "README.md"]
    files += ["a-Q8_0.gguf", "b-a-Q8_0.gguf"]
    assert naming.choose("repo", files, quant) == chosen
    for unclear, problem in (("Q8_0", "several Q8_0 files"), ("Q4_K", "no Q4_K files")):
        with pytest.raises(InputError, match=f"{problem}. Name one, as in repo:a-Q8_0.gguf"):
            naming.choose("repo", files, unclear)


@pytest.mark.parametrize(
    ("model", "own", "others"),
    [
        ("repo/Q8_0/m-Q8_0.gguf", ["repo/Q8_0/", "repo/Q8_0/x/", "repo/", "repo/MTP/"], ["", "other/"]),
        ("repo/m-UD-TQ1_0/m-UD-TQ1_0.gguf", ["repo/", "repo/MTP/"], ["other/"]),
        ("repo/m-Q8_0.gguf", ["repo/", "repo/MTP/", ""], ["other/", "repo/a/b/"]),
        ("m/m-Q8_0.gguf", ["m/"], ["other/"]),
        ("repo/model-Q8_0.gguf", ["repo/"], ["", "repo/other/"]),  # such a name tells nothing
    ],
)
def test_drafters_are_found_above_and_below_a_file_nearest_first(folder, tmp_path, monkeypatch, model, own, others):
    file = tmp_path / model
    stem = file.name.partition("-")[0]
    for place in (*own, *others):
        (tmp_path / place).mkdir(parents=True, exist_ok=True)
        for name in (stem, f"my-{stem}", f"{stem}-heretic"):
            (tmp_path / place / f"mtp-{name}-F16.gguf").touch()
    file.parent.mkdir(exist_ok=True)
    shutil.copy(folder / "tiny-Q4_0.gguf", file)
    monkeypatch.chdir(file.parent)
    for name in (str(file), file.name, str(file.parent)):
        found = drafters_beside(open_checkpoint(name, LoadOptions()), LoadOptions())
        assert found == [str(tmp_path / place / f"mtp-{stem}-F16.gguf") for place in own]


def hub_of(folder, fetched):
    commit = "a" * 40
    files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.gguf")}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name = unquote(self.path).partition("/resolve/")[2].partition("/")[2]
            tree = [{"type": "file", "path": path, "size": len(data), "oid": "b" * 40} for path, data in files.items()]
            listing = {"id": "owner/tiny", "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            body = files.get(name, b"") if name else json.dumps(tree if "/tree/" in self.path else listing).encode()
            self.send_response(200 if body else 404)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for key, value in (headers | ({} if body else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET":
                fetched.extend(filter(None, [name]))
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


def test_only_the_named_files_come_from_the_hub_and_serve_offline(folder, generate, hub_at, monkeypatch):  # noqa: F811
    from huggingface_hub import constants

    with hub_of(folder, fetched := []) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub_at(server.server_port)
        assert "has several GGUF files. Name one" in generate("--model", "owner/tiny").error
        online = generate("--model", "owner/tiny:Q8_0")
        server.shutdown()
    assert online.code == 0 and fetched == naming.parts("Q8_0/tiny-Q8_0-00001-of-00003.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = generate("--model", "owner/tiny:Q8_0")
    assert offline.code == 0 and offline.results["output"] == online.results["output"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>" + data, "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0a", "Git LFS pointer"),
        (lambda data: data[:4] + data[7:3:-1] + data[8:], "big-endian"),
        (lambda data: data[:20], "truncated or damaged: it ends too soon"),
        (lambda data: data[:2000], "truncated or damaged: it ends too soon"),
        (lambda data: data[:-1], "truncated or damaged: it ends too soon"),
        (lambda data: data.replace(b"\n", b"\r\n"), "truncated or damaged"),
    ],
)
def test_damaged_bytes_get_one_message(folder, tmp_path, generate, damage, message):
    (file := tmp_path / "model.gguf").write_bytes(damage((folder / "tiny-Q4_0.gguf").read_bytes()))
    assert message in generate("--model", file).error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, "damaged: it lacks the tensor blk.1.ffn_up.weight"),
        ({"blk.1.ffn_up.weight": np.ones((64, 96), np.float32)}, "is (64, 96), where its settings imply (96, 64)"),
        ({"blk.0.ffn_extra.scale": np.ones(1, np.float32)}, "does not have, such as 'blk.0.ffn_extra.scale'"),
        ({"rope_freqs.weight": np.arange(1, 9, dtype=np.float32)}, "not scaled as Llama 3's are"),
        ({"llama.block_count": 1}, "does not have, such as 'blk.1."),
        ({"llama.block_count": 10**6}, "for 1000000 layers"),
        ({"llama.context_length": 2**30}, "its llama.context_length is 1073741824"),
        ({"llama.context_length": None}, "lacks the key llama.context_length"),
        ({"llama.embedding_length": "64"}, "its llama.embedding_length is '64'"),
        ({"llama.rope.dimension_count": 8}, "RoPE on 8 of a head's 16 channels"),
        ({"llama.attention.causal": False}, "cannot write text"),
        ({"general.architecture": "mamba"}, "the architecture 'mamba', and only llama,"),
        ({"general.type": "adapter"}, "no model, but"),
        ({"tokenizer.ggml.pre": None}, "the pre-tokenizer None"),
        ({"tokenizer.ggml.merges": ["no such"]}, "is damaged"),
    ],
)
def test_what_is_missing_or_not_read_is_named(tmp_path, generate, changes, message):
    both = contents(tiny_model())
    for name, value in changes.items():
        both[name.endswith(("weight", "scale"))][name] = value
    file = write(tmp_path / "model.gguf", *({k: v for k, v in one.items() if v is not None} for one in both))
    assert message in generate("--model", file).error


def test_an_unknown_setting_gets_a_warning(tmp_path, caplog):
    metadata, tensors = contents(tiny_model())
    open_checkpoint(str(write(tmp_path / "m.gguf", metadata | {"llama.novelty": 2}, tensors)), LoadOptions())
    assert "settings that are not read, such as 'novelty'" in caplog.text


def test_any_change_to_the_header_is_read_or_gets_a_message(folder, tmp_path):
    whole, dice, refused = (folder / "tiny-Q4_0.gguf").read_bytes(), random.Random(0), 0
    reader = GGUFReader(folder / "tiny-Q4_0.gguf")
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:4])]
    for trial in range(TRIALS):
        data, field = bytearray(whole), dice.choice(fields)
        size = sum(part.nbytes for part in field.parts)
        at = field.offset + dice.choice([dice.randrange(size), size - dice.randint(1, 4)])
        data[at] = dice.choice([0, 255, data[at] ^ 1 << dice.randrange(8)])
        (file := tmp_path / f"{trial}.gguf").write_bytes(data)
        try:
            load_tokenizer(open_checkpoint(str(file), LoadOptions()), LoadOptions())
        except InputError as error:
            refused += 1
            assert str(file) in str(error) and len(str(error).splitlines()) == 1
    assert TRIALS / 2 < refused < TRIALS
