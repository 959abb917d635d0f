"""Runs the examples of the manual, and holds its lists to the code."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import webdataset_builder
from tests.corpora.layouts import img2dataset
from tests.servers import serve_hub
from tests.support import image_bytes, sound_bytes, text_members, write_tar
from webdataset_builder._cli.main import main
from webdataset_builder._options import OPTION_NAMES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    pattern = rf"(?<!<!-- not run -->\n)```{language}\n(.*?)```"
    return re.findall(pattern, page.read_text(), re.DOTALL)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    for shard in range(4):
        numbers = range(16 * shard, 16 * shard + 16)
        images = [(f"{n:06d}.jpg", image_bytes(n, format="JPEG")) for n in numbers]
        members = sorted([*text_members(16, 16 * shard), *images])
        write_tar(tmp_path / "shards" / f"train-{shard:03d}.tar", members)
    monkeypatch.chdir(tmp_path)


def write_clips():
    command = "ffmpeg -v error -f lavfi -i testsrc=size=32x32:duration=0.4 clip.mp4"
    subprocess.run(command.split(), check=True)
    write_tar(Path("clips/0.tar"), {f"{n}.mp4": Path("clip.mp4").read_bytes() for n in range(3)})


def write_media():
    sizes = [(40, 40), (50, 30), (30, 50)] * 4
    pairs = {
        f"{n}.{field}": image_bytes(n, size, format, mode)
        for n, size in enumerate(sizes)
        for field, format, mode in [("jpg", "JPEG", "RGB"), ("mask.png", "PNG", "P")]
    }
    write_tar(Path("masks/0.tar"), pairs)
    sounds = {f"{n}.flac": sound_bytes(n, 3000 * (1 + n % 3), 24_000) for n in range(12)}
    write_tar(Path("speech/0.tar"), sounds)


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if blocks(page, "python") and page.name not in ("ray.md", "recipes.md")
    ],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, scratch):
    if "clips/" in page.read_text():
        write_clips()
    if "speech/" in page.read_text():
        write_media()
    if "img2dataset/" in page.read_text():
        img2dataset(Path("img2dataset"))
    namespace = {"__name__": "example"}
    shutil.copytree("shards", "hub/org/repo")
    with serve_hub(Path("hub").absolute()):
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), namespace)


def test_command_examples_succeed(scratch):
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    calls = [shlex.split(line, comments=True) for line in lines if line.startswith("webdataset-")]
    assert {call[1] for call in calls} == {"inspect", "verify", "index", "convert"}
    assert [call for call in calls if main(call[1:]) != 0] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_every_option_is_documented():
    page = (ROOT / "docs" / "options.md").read_text()
    public = [name for name in OPTION_NAMES if not name.startswith("_")]
    assert [name for name in public if f"| `{name}` |" not in page] == []


def test_the_architecture_page_names_every_folder():
    package = Path(webdataset_builder.__file__).parent
    folders = {path.parent.name for path in package.glob("*/__init__.py")}
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert set(re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)) == folders


def test_the_public_names_are_the_promised_ones():
    promised = """Audio Image Join SampleError SchemaError ShardError Video WebDataset
        WebDatasetConfig WebDatasetError group_samples load register unregister write"""
    assert dir(webdataset_builder) == promised.split()
    assert all(callable(getattr(webdataset_builder, name)) for name in promised.split())


def test_the_demo_prints_features_and_a_batch(capsys):
    demo = ROOT / "examples" / "demo.py"
    exec(compile(demo.read_text(), str(demo), "exec"), {"__file__": str(demo)})
    printed = capsys.readouterr().out
    assert "png: Image(" in printed
    assert "(4, 32, 32, 3)" in printed
