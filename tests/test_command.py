"""The gpuclust command."""

import subprocess
import sys

import pytest

from gpuclust.__main__ import main


def test_every_algorithm_finds_the_clusters(backend, size, capsys):
    main(["--points", str(size(150, 900)), "--clusters", "3", "--features", "3", "--backend", backend])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-4:]]
    assert [row[:2] for row in rows] == [
        [name, backend] for name in ("KMeans", "FuzzyCMeans", "FLAME", "BestK")
    ]
    assert all(row[3] == "3" and float(row[4]) > 0.9 for row in rows)


def test_runs_as_a_module_from_any_folder_and_saves_a_picture(tmp_path):
    command = [sys.executable, "-m", "gpuclust", "--points", "400", "--plot", "clusters.png"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "clusters.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("option", ["--points", "--features", "--clusters"])
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([option, "0"])
    assert f"{option} must be at least" in capsys.readouterr().err
