"""Hub ids, through the real client and a server of the test's own."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import onnx
import pytest
from support import ROOT, refusal

import portamento
from portamento.formats.hub_files import select
from testbed.conformer import experiment, u2pp

STORED = ROOT / "tests/stored/1"


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves the folders NAME/REVISION under the server's root, for any owner."""

    def log_message(self, *_):
        pass

    def answer(self, code, body=b"", **headers):
        self.send_response(code)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/models")
        _, name, action, revision, file = (*map(unquote, path[1:].split("/", 4)), "", "", "", "")[:5]
        if name == "down" or (self.server.root / "down").exists():
            return None
        if name == "gated":
            return self.answer(403, X_Error_Code="GatedRepo")
        revisions = {digest(bytes(folder)): folder for folder in self.server.root.glob(f"{name}/*")}
        wanted = (revision or "main").replace("/", "-")
        commit = next((sha for sha, folder in revisions.items() if wanted in (sha, folder.name)), None)
        if commit is None:
            return self.answer(404, X_Error_Code="RevisionNotFound" if revisions else "RepoNotFound")
        folder = revisions[commit]
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        if action == "resolve":
            if files[file] == b"broken":
                return self.answer(400)
            if files[file] == b"pushed meanwhile":
                commit = digest(files[file])
            return self.answer(200, files[file], ETag=f'"{digest(files[file])}"', X_Repo_Commit=commit)
        if action == "tree":  # as on a mirror that serves only what `from_pretrained` asks for
            return self.answer(404)
        rows = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
        return self.answer(200, json.dumps({"id": name, "sha": commit, "siblings": rows}).encode())

    do_HEAD = do_GET


CLIENT = """
import json, sys, portamento
for line in sys.stdin:
    try:
        answer = str(portamento.open(line.strip()).path)
    except portamento.PortamentoError as error:
        answer = f"error: {error}"
    print(json.dumps(answer), flush=True)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def fetch(root, tmp_path_factory):
    """Opens an id, and gives the checkpoint's path or the error. The client reads its settings once, on import."""
    home = tmp_path_factory.mktemp("home")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home)}
        settings |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", CLIENT], env=settings, cwd=home, text=True, **pipes) as client:

            def fetch(name):
                print(name, file=client.stdin, flush=True)
                return json.loads(client.stdout.readline())

            yield fetch
        server.shutdown()


def names(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def put(folder, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.mark.parametrize(("name", "said"), [("gated", "is gated"), ("missing", "spelling"), ("down", "connection")])
def test_a_model_that_the_hub_does_not_give(fetch, name, said):
    message = fetch(f"owner/{name}")
    assert said in message and len(message.splitlines()) == 2


@pytest.mark.parametrize("target", ["wenet", "paddle", "onnx", "sherpa-onnx"])
def test_our_own_export_comes_down_whole(fetch, root, tmp_path, target):
    config = u2pp(width=16, layers=1, units=4, hidden=16, heads=2)
    source = experiment(tmp_path / "exp", config, ["<blank>", "a", "b", "<sos/eos>"])
    put(tmp_path / "exp", "bpe.model")
    port = portamento.convert(source, root / target / "main", target, verify=False).output
    put(port, "README.md")
    assert names(Path(fetch(f"owner/{target}")).parent) == names(port)


def test_a_package_comes_down_whole_at_the_top_or_inside(fetch, root):
    for name, inner in (("top", "."), ("inside", "a [1].mlpackage")):
        shutil.copytree(STORED / "coreml.mlpackage", root / name / "main" / inner)
        assert names(fetch(f"owner/{name}")) == names(STORED / "coreml.mlpackage")


def test_external_data_and_shards_come_whatever_they_are_called(fetch, root):
    folder = root / "external/main"
    put(folder, "model_fp16.onnx", "model_fp16.onnx_data")
    graph = onnx.load(STORED / "onnx/model.onnx")
    onnx.save(graph, folder / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=64)
    assert names(Path(fetch("owner/external")).parent) == {"model.onnx", "weights.bin"}

    folder = root / "shards/main"
    put(folder, "pytorch_model.bin", "consolidated.safetensors")
    shutil.copy(STORED / "transformers/model.safetensors", folder / "part1.safetensors")
    homes = dict.fromkeys(portamento.open(STORED / "transformers"), "part1.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert names(Path(fetch("owner/shards")).parent) == {"model.safetensors.index.json", "part1.safetensors"}


def test_a_file_that_the_config_names_comes_even_from_among_other_checkpoints(fetch, root):
    folder = root / "named/main"
    put(folder, "exp/1.pt", "exp/means", "exp/pieces.model", "exp/unrelated")
    shutil.copy(STORED / "source.pt", folder / "final.pt")
    (folder / "train.yaml").write_text("cmvn_file: /home/me/exp/means\nspm_model_prefix: exp/pieces\n")
    assert names(Path(fetch("owner/named")).parent) == {"final.pt", "train.yaml", "exp/means", "exp/pieces.model"}


def test_and_from_above_the_models_folder_as_in_a_recipe(fetch, root):
    folder = root / "recipe/main"
    put(folder, "data/mean_std.json", "data/other.json", "conf/other.yaml", "exp/u2/1.pt")
    shutil.copy(STORED / "source.pt", folder / "exp/u2/2.pt")
    (folder / "exp/u2/model.yaml").write_text("preprocess_config: conf/preprocess.yaml\n")
    (folder / "conf/preprocess.yaml").write_text("process:\n- cmvn_path: data/mean_std.json\n")
    needed = {"exp/u2/2.pt", "exp/u2/model.yaml", "conf/preprocess.yaml", "data/mean_std.json"}
    assert names(Path(fetch("owner/recipe/exp/u2/2.pt")).parents[2]) == needed


def test_subfolders_files_and_revisions_with_and_without_a_connection(fetch, root):
    for revision, stored in (("main", "transformers"), ("refs-pr-1", "onnx")):
        for inner in ("small/en", "large"):
            shutil.copytree(STORED / stored, root / "parts" / revision / inner)
    assert "owner/parts/large@main, owner/parts/small/en@main" in fetch("owner/parts@main")
    assert "Did you mean large?" in fetch("owner/parts/larg")
    assert "has no revision v2" in fetch("owner/parts/large@v2")
    ids = ("owner/parts/small/en/", "owner/parts/small/en@refs/pr/1", "owner/parts/small/en/model.onnx@refs/pr/1")
    paths = [Path(fetch(one)) for one in ids]
    assert [path.name for path in paths] == ["model.safetensors", "model.onnx", "model.onnx"]
    assert names(paths[0].parents[2]) == {f"small/en/{name}" for name in names(STORED / "transformers")}
    put(root, "down")
    try:
        assert [Path(fetch(one)) for one in ids] == paths and "connection" in fetch("owner/parts/large")
    finally:
        (root / "down").unlink()


def test_a_download_that_breaks_off_is_not_taken_for_the_model(fetch, root):
    shutil.copytree(STORED / "transformers", root / "broken/main")
    (root / "broken/main/preprocessor_config.json").write_text("broken")
    assert "didn't give it" in fetch("owner/broken")
    put(root, "down")
    try:
        assert "didn't give it" in fetch("owner/broken")
    finally:
        (root / "down").unlink()


def test_files_of_two_commits_are_not_taken_for_one_model(fetch, root):
    shutil.copytree(STORED / "transformers", root / "moving/main")
    (root / "moving/main/preprocessor_config.json").write_text("pushed meanwhile")
    assert "changed on the Hub" in fetch("owner/moving")


@pytest.mark.parametrize(
    ("taken", "skipped"),
    [
        (
            "model.safetensors config.json README.md alphabet.json language_model/5gram.bin language_model/attrs.json "
            "mel_filters.npz lm_model.bin bpe.model global_cmvn conf/preprocess.yaml",
            "pytorch_model.bin flax_model.msgpack tf_model.h5 rust_model.ot model.onnx model.onnx_data ggml-model.bin "
            "model.fp16.safetensors a.nemo training_args.bin optimizer.pt onnx/model.onnx onnx/config.json "
            "checkpoint-500/model.safetensors runs/a/events.out.tfevents.1 sample.wav .gitattributes",
        ),
        ("model.safetensors adapter_config.json adapter_model.safetensors", "adapter_model.bin adapter.eng.bin"),
        ("encoder.onnx ctc.onnx config_ctc.yaml calibration/chunk/0000.bin", "encoder.int8.onnx"),
        ("mine.safetensors", "mine.ckpt mine.onnx scheduler.pt"),
        ("mine.bin", "training_args.bin"),
        ("model.bin config.json vocabulary.txt tokenizer.json preprocessor_config.json", ".gitattributes"),
    ],
    ids=range(6),
)
def test_one_copy_of_the_weights_is_taken_with_all_that_goes_with_it(taken, skipped):
    selection = select(dict.fromkeys([*taken.split(), *skipped.split()], 1), "", "o/n", "")
    assert sorted(selection.weights + selection.companions) == sorted(taken.split())


def test_a_large_file_is_taken_only_if_it_is_known():
    sizes = dict.fromkeys(["model.pt", "4gram.arpa.gz", "tokenizer.json", "unknown.blob"], 10**9)
    assert select(sizes, "", "o/n", "").companions == ["4gram.arpa.gz", "tokenizer.json"]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ("ggml-tiny.bin ggml-base.bin", "o/n/ggml-base.bin@v1"),
        ("ggml-silero-v5.bin", "voice activity"),
        ("saved_model.pb variables/variables.index", "SavedModel"),
        ("1.pt 2.pt train.yaml", "o/n/1.pt@v1"),
        ("README.md", "holds no checkpoint"),
    ],
)
def test_what_cannot_be_opened_is_refused_before_any_download(files, said):
    with pytest.raises(portamento.PortamentoError, match=re.escape(said)):
        select(dict.fromkeys(files.split(), 1), "", "o/n", "@v1")


@pytest.mark.parametrize(
    "name", ["exp/model", "exp/run/final.pt", "nowhere/model.pt", "../a/b", "a/b/../c", "model@v1"]
)
def test_a_path_with_a_slip_in_it_is_not_sent_to_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("portamento.formats.hub._fetch", pytest.fail)
    Path("exp").mkdir()
    assert f"{name} does not exist" in refusal("inspect", name)
