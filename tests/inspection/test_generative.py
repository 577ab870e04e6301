"""Inspecting language and speech models, and their packages."""

import json
from pathlib import Path

from tests import generative_models, tiny_models
from tests.generative_models import CACHE_HEADS, END_OF_TURN, HEAD_SIZE, LAYERS, LIMIT

CACHED_VALUES = 2 * LAYERS * CACHE_HEADS * LIMIT * HEAD_SIZE


def test_a_package_beside_its_folder(cli, decoder_folder, decoder_package):
    ran = cli(
        "inspect", decoder_folder, decoder_package.path, "--json", "facts.json", "--svg", "both.svg"
    )
    assert ran.status == 0, ran.stderr
    assert ran.stdout.count(f"context     {LIMIT} tokens") == 2
    assert ran.stdout.count(f"stops at    {END_OF_TURN}") == 2
    assert "decode (the default)" in ran.stdout and "Nothing blocks compiling" in ran.stdout
    facts = json.loads(Path("facts.json").read_text())
    assert facts["model"]["generation"]["cache_bytes"] == {"float32": 4 * CACHED_VALUES}
    sizes = facts["package"]["generation"]["cache_bytes"]
    assert sizes.get("float16", 0) / 2 + sizes.get("float32", 0) / 4 == CACHED_VALUES
    assert "tokenizer.json" in facts["package"]["generation"]["files"]


def test_a_folder_with_an_encoder(cli, tmp_path):
    ran = cli("inspect", generative_models.whisper(tmp_path / "speech"))
    assert ran.status == 0, ran.stderr
    assert "from audio, through an encoder" in ran.stdout and "Encoder of" in ran.stdout


def test_the_tokenizer_is_saved(cli, decoder_folder, decoder_package):
    assert cli("inspect", decoder_package.path, "--save-files", "app/assets").status == 0
    saved = {path.name: path.read_bytes() for path in Path("app/assets").iterdir()}
    assert saved.keys() == decoder_package.manifest.generation.files.keys()
    assert saved["tokenizer.json"] == (decoder_folder / "tokenizer.json").read_bytes()


def test_files_are_saved_only_from_a_package_and_into_the_folder(cli, decoder_package, classifier):
    cli("inspect", classifier.path, "--save-files", "out").assert_refused(4, "no tokenizer")

    def misname(metadata):
        files = metadata["generation"]["files"]
        files["../tokenizer.json"] = files.pop("tokenizer.json")

    folder = tiny_models.unpack(decoder_package, Path("misnamed"), misname)
    cli("inspect", folder, "--save-files", "out").assert_refused(4, "not a plain file name")
    assert not Path("out").exists()
