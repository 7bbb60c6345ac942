"""A script's output files are kept even if they cannot be uploaded."""

SCRIPT = """
open("note.txt", "w").write("small")
open("weights.bin", "wb").truncate(300_000_000)
"""


def test_oversized_files_stay_on_worker(local_cluster):
    local_cluster.ensure_workers()
    local_cluster.add_worker("scripts", GRADCHORD_ALLOW_CODE="1")
    (local_cluster.directory / "large.py").write_text(SCRIPT)
    run = local_cluster.run_job({"script": "large.py"})
    assert [path.name for path in (run.results / "files").iterdir()] == ["note.txt"]
    [retained_path] = (local_cluster.directory / "worker" / "leftovers").glob("*/files/weights.bin")
    assert retained_path.stat().st_size == 300_000_000
    assert str(retained_path.parent) in run.summary["warning"]
    assert str(retained_path.parent) in run.output
