"""Build a folder from which a site with no network installs fedquantile. It needs pip and uv."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# uv's name for each platform, and the tags of the wheels that run on it.
PLATFORMS = {
    "windows": ("x86_64-pc-windows-msvc", ["win_amd64"]),
    "linux": (
        "x86_64-manylinux_2_28",
        ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))],
    ),
    "macos": ("aarch64-apple-darwin", ["macosx_14_0_arm64"]),
}


def run(*arguments: object) -> None:
    if subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT).returncode:
        sys.exit(f"error: {arguments[0]} failed, as it says above. No folder was written.")


def build(platform: str, python: str, extras: list[str], folder: Path) -> None:
    target, tags = PLATFORMS[platform]
    listed = folder / "requirements.txt"
    # pip alone would choose the dependencies for this machine, and miss those of Windows.
    run(
        *("uv", "pip", "compile", "--quiet", "pyproject.toml", "--constraint", "constraints.txt"),
        *("--python-platform", target, "--python-version", python, "--only-binary", ":all:"),
        *("--no-header", "--no-annotate", "--output-file", listed),
        *(f"--extra={extra}" for extra in extras),
    )
    run(
        *("pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"),
        *("--python-version", python, "--requirement", listed, "--dest", folder),
        *(f"--platform={tag}" for tag in tags),
    )
    run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ".")
    listed.write_text(f"--no-index\n--find-links .\nfedquantile\n{listed.read_text()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=PLATFORMS, help="the site's; macos is Apple silicon")
    parser.add_argument("--python", default="3.11", help="the site's version [default: 3.11]")
    parser.add_argument("--extras", default="excel,parquet,readstat", help="[default: %(default)s]")
    parser.add_argument("-o", "--output", type=Path, help="[default: dist/PLATFORM-PYTHON]")
    given = parser.parse_args()
    output = given.output or Path("dist", f"{given.platform}-{given.python}")
    if output.exists():
        sys.exit(f"error: {output} exists. Remove it, or name another folder with -o.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent.resolve()) as aside:
        (folder := Path(aside, "wheels")).mkdir()
        build(given.platform, given.python, list(filter(None, given.extras.split(","))), folder)
        folder.rename(output)
    print(f"Wrote {output}. Copy it to the site, and there run:")
    print(f"python -m pip install --disable-pip-version-check -r {output.name}/requirements.txt")


if __name__ == "__main__":
    main()
