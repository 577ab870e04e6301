"""The example jobs, the project's own suite and the manual's suites."""

import re
import shutil
from pathlib import Path

from scripts.download_models import DEFAULT_MODELS
from tvmdeploy.regression.suite import load_suite
from tvmdeploy.regression.suite_keys import BUDGETS, CASE_KEYS, SETTING_KEYS

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "nightly"
MANUAL = (ROOT / "docs" / "nightly.md").read_text()


def test_the_manuals_suites_load_and_give_the_names_it_lists(tmp_path):
    for name in re.findall(r'"([\w/]+\.(?:onnx|tar|npz|jsonl))"', MANUAL):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    names = set()
    for text in re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL):
        (tmp_path / "suite.toml").write_text(text)
        names |= {case.name for case in load_suite(tmp_path / "suite.toml").cases}
    assert len(names) > 4
    assert [name for name in names if f"`{name}`" not in MANUAL] == []


def test_the_manual_has_every_key():
    assert [key for key in (*CASE_KEYS, *SETTING_KEYS, *BUDGETS) if f"`{key}`" not in MANUAL] == []


def test_the_projects_suite_measures_the_downloaded_models(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "build" / "models").mkdir(parents=True)
    for name in DEFAULT_MODELS:
        (tmp_path / "build" / "models" / f"{name}.onnx").touch()
    suite = load_suite(shutil.copy(ROOT / "scripts" / "nightly.toml", tmp_path / "scripts"))
    assert {(case.model.stem, case.threads) for case in suite.cases} == {
        (name, threads) for name in DEFAULT_MODELS for threads in (1, 2)
    }
